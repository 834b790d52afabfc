//! How each family marks its reasoning.

use crate::tools::HARMONY;

/// The texts around a model's reasoning.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

static TAGS: [ReasoningTags; 3] = [
    ReasoningTags { open: "<think>", close: "</think>" },
    // Gemma 4.
    ReasoningTags { open: "<|channel>thought", close: "<channel|>" },
    // Mistral.
    ReasoningTags { open: "[THINK]", close: "[/THINK]" },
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
    /// The mode of a chat template's model, whatever the prompt.
    pub fn of(template: &str) -> Self {
        if HARMONY.signs.iter().all(|sign| template.contains(sign)) {
            return Self::Channels;
        }
        let tags = TAGS.iter().find(|tags| template.contains(tags.open) || template.contains(tags.close));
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
