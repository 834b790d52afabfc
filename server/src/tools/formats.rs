//! Each family's tool-call format.

use super::format::Piece::{Id, Name, Text};
use super::format::{Arguments, Call, CallId, ParameterTags, ToolFormat};

/// A template has the first format whose signs it has, so a format comes before any whose signs are among its own.
static FORMATS: [&ToolFormat; 16] = [
    &HARMONY,
    &GEMMA4,
    &KIMI,
    &DEEPSEEK_V32,
    &DEEPSEEK_V4,
    &DEEPSEEK_V3,
    &DEEPSEEK_V31,
    &MISTRAL_WITH_IDS,
    &MISTRAL_NAMED,
    &MISTRAL,
    &GLM47,
    &GLM45,
    &QWEN_XML,
    &HERMES,
    &GRANITE,
    &LLAMA3,
];

/// The values of `--tool-call-parser`, and the versions of each format.
pub(crate) const FORMAT_NAMES: [(&str, &[&ToolFormat]); 14] = [
    ("hermes qwen qwen25", &[&HERMES]),
    ("qwen3_coder qwen3_xml", &[&QWEN_XML]),
    ("glm45 glm", &[&GLM47, &GLM45]),
    ("glm47", &[&GLM47]),
    ("deepseekv3", &[&DEEPSEEK_V3]),
    ("deepseekv31", &[&DEEPSEEK_V31]),
    ("deepseekv32", &[&DEEPSEEK_V32]),
    ("deepseekv4", &[&DEEPSEEK_V4]),
    ("kimi_k2", &[&KIMI]),
    ("gpt-oss openai", &[&HARMONY]),
    ("gemma4", &[&GEMMA4]),
    ("mistral", &[&MISTRAL_WITH_IDS, &MISTRAL_NAMED, &MISTRAL]),
    ("granite", &[&GRANITE]),
    ("llama3 llama3_json", &[&LLAMA3]),
];

impl ToolFormat {
    /// The format that a chat template writes or asks for.
    pub fn of(template: &str) -> &'static Self {
        Self::among(&FORMATS, template).unwrap_or(&JSON_LINES)
    }

    pub fn among(formats: &[&'static Self], template: &str) -> Option<&'static Self> {
        formats.iter().copied().find(|format| format.signs.iter().all(|sign| template.contains(sign)))
    }

    pub fn is_harmony(&self) -> bool {
        self.name == HARMONY.name
    }
}

/// One call on each line, as the whole answer. Models without a format of their own are asked for it.
pub(crate) const JSON_LINES: ToolFormat = ToolFormat {
    name: "JSON lines",
    signs: &[],
    markers: &[],
    unmarked_head: None,
    openings: &[""],
    call: Call::Object("arguments"),
    close: "",
    separator: Some("\n"),
    ending: "",
    id: CallId::Any,
    is_inherited: false,
};

const LLAMA3: ToolFormat = ToolFormat {
    name: "Llama 3",
    signs: &["<|start_header_id|>", "\"parameters\""],
    call: Call::Object("parameters"),
    separator: None,
    ..JSON_LINES
};

/// Also that of Qwen2.5, Qwen3, Qwen3-Next, Granite 4 and SmolLM3.
const HERMES: ToolFormat = ToolFormat {
    name: "Hermes",
    signs: &["<tool_call>"],
    markers: &["<tool_call>"],
    openings: &["\n"],
    close: "\n</tool_call>",
    separator: Some("\n<tool_call>\n"),
    ..JSON_LINES
};

const MISTRAL: ToolFormat = ToolFormat {
    name: "Mistral",
    signs: &["[TOOL_CALLS]"],
    markers: &["[TOOL_CALLS]"],
    openings: &[" [", "["],
    separator: Some(", "),
    ending: "]",
    id: CallId::NineCharacters,
    ..JSON_LINES
};

const MISTRAL_NAMED: ToolFormat = ToolFormat {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    openings: &[""],
    call: Call::Headed(&[Name, Text("[ARGS]")], Arguments::Json),
    separator: Some("[TOOL_CALLS]"),
    ending: "",
    ..MISTRAL
};

const MISTRAL_WITH_IDS: ToolFormat = ToolFormat {
    signs: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    call: Call::Headed(&[Name, Text("[CALL_ID]"), Id, Text("[ARGS]")], Arguments::Json),
    ..MISTRAL_NAMED
};

/// Granite 3.1 writes the second marker, though its template asks for the first.
const GRANITE: ToolFormat = ToolFormat {
    name: "Granite 3",
    signs: &["<|tool_call|>"],
    markers: &["<|tool_call|>", "<tool_call>"],
    id: CallId::Any,
    ..MISTRAL
};

/// That of Qwen3-Coder and Qwen3.5.
const QWEN_XML: ToolFormat = ToolFormat {
    name: "Qwen XML",
    signs: &["<tool_call>", "<function=", "<parameter="],
    unmarked_head: Some("<function="),
    call: Call::Headed(
        &[Text("<function="), Name, Text(">\n")],
        Arguments::Tagged(ParameterTags {
            before_key: "<parameter=",
            before_string: ">",
            before_json: ">",
            padding: "\n",
            after_value: "</parameter>",
            space: "\n",
            ends: &["</function>", "</tool_call>"],
        }),
    ),
    ..HERMES
};

const GLM45_TAGS: ParameterTags = ParameterTags {
    before_key: "<arg_key>",
    before_string: "</arg_key>\n<arg_value>",
    before_json: "</arg_key>\n<arg_value>",
    padding: "",
    after_value: "</arg_value>",
    space: "\n",
    ends: &["</tool_call>"],
};

const GLM45: ToolFormat = ToolFormat {
    name: "GLM",
    signs: &["<tool_call>", "<arg_key>"],
    markers: &["<tool_call>"],
    call: Call::Headed(&[Name, Text("\n")], Arguments::Tagged(GLM45_TAGS)),
    separator: Some("\n<tool_call>"),
    ..JSON_LINES
};

/// From GLM-4.7 on, nothing comes between the tags.
const GLM47: ToolFormat = ToolFormat {
    signs: &["<tool_call>", "</arg_key><arg_value>"],
    call: Call::Headed(
        &[Name],
        Arguments::Tagged(ParameterTags {
            before_string: "</arg_key><arg_value>",
            before_json: "</arg_key><arg_value>",
            space: "",
            ..GLM45_TAGS
        }),
    ),
    separator: Some("<tool_call>"),
    ..GLM45
};

const DEEPSEEK_V31: ToolFormat = ToolFormat {
    name: "DeepSeek",
    signs: &["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"],
    markers: &["<｜tool▁calls▁begin｜>"],
    call: Call::Headed(&[Text("<｜tool▁call▁begin｜>"), Name, Text("<｜tool▁sep｜>")], Arguments::Json),
    close: "<｜tool▁call▁end｜>",
    separator: Some(""),
    ending: "<｜tool▁calls▁end｜>",
    ..JSON_LINES
};

/// Also that of R1. The Qwen and Llama models that were distilled from R1 inherit the template.
const DEEPSEEK_V3: ToolFormat = ToolFormat {
    signs: &["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>", "```json"],
    call: Call::Headed(
        &[Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name, Text("\n```json\n")],
        Arguments::Json,
    ),
    close: "\n```<｜tool▁call▁end｜>",
    separator: Some("\n"),
    is_inherited: true,
    ..DEEPSEEK_V31
};

const DEEPSEEK_V32: ToolFormat = ToolFormat {
    name: "DeepSeek DSML",
    signs: &["｜DSML｜", "function_calls>"],
    markers: &["<｜DSML｜function_calls>"],
    openings: &["\n"],
    call: Call::Headed(
        &[Text("<｜DSML｜invoke name=\""), Name, Text("\">\n")],
        Arguments::Tagged(ParameterTags {
            before_key: "<｜DSML｜parameter name=\"",
            before_string: "\" string=\"true\">",
            before_json: "\" string=\"false\">",
            padding: "",
            after_value: "</｜DSML｜parameter>",
            space: "\n",
            ends: &["</｜DSML｜invoke>"],
        }),
    ),
    close: "\n",
    separator: Some(""),
    ending: "</｜DSML｜function_calls>",
    ..JSON_LINES
};

const DEEPSEEK_V4: ToolFormat = ToolFormat {
    signs: &["｜DSML｜", "tool_calls>"],
    markers: &["<｜DSML｜tool_calls>"],
    ending: "</｜DSML｜tool_calls>",
    ..DEEPSEEK_V32
};

const KIMI: ToolFormat = ToolFormat {
    name: "Kimi",
    signs: &["<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"],
    markers: &["<|tool_calls_section_begin|>"],
    call: Call::Headed(
        &[Text("<|tool_call_begin|>functions."), Name, Text(":"), Id, Text("<|tool_call_argument_begin|>")],
        Arguments::Json,
    ),
    close: "<|tool_call_end|>",
    separator: Some(""),
    ending: "<|tool_calls_section_end|>",
    id: CallId::Numbered,
    ..JSON_LINES
};

const GEMMA4: ToolFormat = ToolFormat {
    name: "Gemma 4",
    signs: &["<|tool_call>call:", "<|\"|>"],
    markers: &["<|tool_call>"],
    call: Call::Headed(&[Text("call:"), Name], Arguments::Gemma),
    close: "<tool_call|>",
    separator: Some("<|tool_call>"),
    ..JSON_LINES
};

/// That of gpt-oss. This is the header that a grammar forces; `text/harmony.rs` reads every other order of its parts.
pub(crate) const HARMONY: ToolFormat = ToolFormat {
    name: "Harmony",
    signs: &["<|start|>", "<|channel|>", "<|message|>"],
    markers: &["<|channel|>commentary to=functions."],
    call: Call::Headed(&[Name, Text(" <|constrain|>json<|message|>")], Arguments::Json),
    separator: None,
    ..JSON_LINES
};
