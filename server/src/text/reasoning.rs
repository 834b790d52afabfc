//! How each family marks its reasoning.

/// The texts around a model's reasoning.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

const THINK: ReasoningTags = ReasoningTags { open: "<think>", close: "</think>" };
const GEMMA4: ReasoningTags = ReasoningTags { open: "<|channel>thought", close: "<channel|>" };
const MISTRAL: ReasoningTags = ReasoningTags { open: "[THINK]", close: "[/THINK]" };
const KIMI: ReasoningTags = ReasoningTags { open: "◁think▷", close: "◁/think▷" };

/// The values of `--reasoning-parser`.
pub(super) const REASONING_NAMES: [(&str, ReasoningMode); 6] = [
    (
        "qwen3 qwen3-thinking deepseek-r1 deepseek-v3 deepseek-v4 glm45 kimi_k2 minimax step3 step3p5 olmo3",
        ReasoningMode::Optional(&THINK),
    ),
    ("gemma4", ReasoningMode::Optional(&GEMMA4)),
    ("mistral", ReasoningMode::Optional(&MISTRAL)),
    ("kimi", ReasoningMode::Optional(&KIMI)),
    ("gpt-oss openai_gptoss", ReasoningMode::Channels),
    ("none", ReasoningMode::Never),
];

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReasoningMode {
    #[default]
    Never,
    /// It does if it begins with the opening tag.
    Optional(&'static ReasoningTags),
    /// It does, because the prompt ends with the opening tag.
    Open(&'static ReasoningTags),
    /// The answer is a run of Harmony messages, each of which names its channel.
    Channels,
}

impl ReasoningMode {
    /// The mode of a model whose chat template is not Harmony's, whatever the prompt.
    pub fn of(template: &str) -> Self {
        let is_mentioned = |tags: &&ReasoningTags| template.contains(tags.open) || template.contains(tags.close);
        let tags = [&THINK, &GEMMA4, &MISTRAL, &KIMI].into_iter().find(is_mentioned);
        tags.map_or(Self::Never, Self::Optional)
    }

    /// The mode of the answer to `prompt`.
    pub fn after(self, prompt: &str) -> Self {
        match self {
            Self::Optional(tags) if prompt.trim_end().ends_with(tags.close) => Self::Never,
            Self::Optional(tags) if prompt.trim_end().ends_with(tags.open) => Self::Open(tags),
            _ => self,
        }
    }

    /// Whether nothing can keep the model from reasoning.
    pub fn is_certain(self) -> bool {
        matches!(self, Self::Open(_) | Self::Channels)
    }

    /// The texts that frame reasoning. A special token that is part of one is read and forced as text.
    pub fn texts(self) -> Vec<&'static str> {
        match self {
            Self::Never => Vec::new(),
            Self::Optional(tags) | Self::Open(tags) => vec![tags.open, tags.close],
            Self::Channels => vec!["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
        }
    }
}
