//! A sample of each family's format. Its template is only a comment with the texts by which the format is recognised.

use serde_json::{Value, json};

use super::{Speaker, offering};

pub struct Family {
    /// The model's special tokens, and any other text that its template has.
    tokens: &'static str,
    signs: &'static str,
    /// An answer that reasons "Hm." and calls `f` with [`arguments`], and then `f_all` if it can make two calls.
    pub reasoning: &'static str,
    pub calls: &'static str,
}

impl Family {
    pub fn speaker(&self) -> Speaker {
        let template = format!("{{# {} {} #}}{{{{ tools | tojson }}}}{{{{ messages }}}}", self.tokens, self.signs);
        Speaker::new(&template, &self.tokens.split(' ').collect::<Vec<_>>())
    }

    pub fn expected_calls(&self) -> Value {
        let second = self.calls.contains("f_all").then(|| json!(["f_all", {}]));
        [json!(["f", arguments()])].into_iter().chain(second).collect()
    }
}

pub fn request() -> Value {
    let properties =
        json!({"a": {"type": "string"}, "b": {"type": "object"}, "c": {"type": "string"}, "d": {"type": "integer"}});
    offering(json!({"properties": properties}))
}

fn arguments() -> Value {
    json!({"a": "\"é\"\n<", "b": {"x": [1, null]}, "c": "7", "d": 7})
}

const THINK: &str = "<think>Hm.</think>";

pub const QWEN_XML: Family = Family {
    tokens: "<think> </think> <tool_call> </tool_call>",
    signs: "<function= <parameter=",
    reasoning: THINK,
    calls: "<tool_call>\n<function=f>\n<parameter=a>\n\"é\"\n<\n</parameter>\n<parameter=b>\n{\"x\": [1, null]}\n</parameter>\n\
        <parameter=c>\n7\n</parameter>\n<parameter=d>\n7\n</parameter>\n</function>\n</tool_call>\n\
        <tool_call>\n<function=f_all>\n</function>\n</tool_call>",
};

const GLM45: Family = Family {
    tokens: "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    signs: "",
    reasoning: THINK,
    calls: "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>\"é\"\n<</arg_value>\n<arg_key>b</arg_key>\n\
        <arg_value>{\"x\": [1, null]}</arg_value>\n<arg_key>c</arg_key>\n<arg_value>7</arg_value>\n\
        <arg_key>d</arg_key>\n<arg_value>7</arg_value>\n</tool_call>\n<tool_call>f_all\n</tool_call>",
};

pub const GLM47: Family = Family {
    signs: "</arg_key><arg_value>",
    calls: "<tool_call>f<arg_key>a</arg_key><arg_value>\"é\"\n<</arg_value><arg_key>b</arg_key>\
        <arg_value>{\"x\": [1, null]}</arg_value><arg_key>c</arg_key><arg_value>7</arg_value>\
        <arg_key>d</arg_key><arg_value>7</arg_value></tool_call><tool_call>f_all</tool_call>",
    ..GLM45
};

pub const DEEPSEEK_V31: Family = Family {
    tokens: "<think> </think> <｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
    signs: "",
    reasoning: THINK,
    calls: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>\
        {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \"c\": \"7\", \"d\": 7}<｜tool▁call▁end｜>\
        <｜tool▁call▁begin｜>f_all<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
};

pub const DEEPSEEK_V3: Family = Family {
    signs: "```json",
    calls: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n\
        {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \"c\": \"7\", \"d\": 7}\n```<｜tool▁call▁end｜>\n\
        <｜tool▁call▁begin｜>function<｜tool▁sep｜>f_all\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..DEEPSEEK_V31
};

const DEEPSEEK_V32: Family = Family {
    tokens: "<think> </think> ｜DSML｜",
    signs: "function_calls>",
    reasoning: THINK,
    calls: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n\
        <｜DSML｜parameter name=\"a\" string=\"true\">\"é\"\n<</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"b\" string=\"false\">{\"x\": [1, null]}</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"c\" string=\"true\">7</｜DSML｜parameter>\n\
        <｜DSML｜parameter name=\"d\" string=\"false\">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"f_all\">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
};

pub const KIMI: Family = Family {
    tokens: "<think> </think> <|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> \
        <|tool_call_end|> <|tool_calls_section_end|>",
    signs: "",
    reasoning: THINK,
    calls: "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>\
        {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \"c\": \"7\", \"d\": 7}<|tool_call_end|>\
        <|tool_call_begin|>functions.f_all:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
};

pub const GEMMA4: Family = Family {
    tokens: "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
    signs: "<|tool_call>call:",
    reasoning: "<|channel>thought\nHm.\n<channel|>",
    calls: "<|tool_call>call:f{a:<|\"|>\"é\"\n<<|\"|>,b:{x:[1,null]},c:<|\"|>7<|\"|>,d:7}<tool_call|>\
        <|tool_call>call:f_all{}<tool_call|>",
};

pub const HARMONY: Family = Family {
    tokens: "<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
    signs: "",
    reasoning: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    calls: "<|channel|>commentary to=functions.f <|constrain|>json<|message|>\
        {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \"c\": \"7\", \"d\": 7}",
};

const MISTRAL_NAMED: Family = Family {
    tokens: "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    signs: "",
    reasoning: "[THINK]Hm.[/THINK]",
    calls: "[TOOL_CALLS]f[ARGS]{\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \"c\": \"7\", \"d\": 7}\
        [TOOL_CALLS]f_all[ARGS]{}",
};

pub const GRANITE: Family = Family {
    tokens: "<|tool_call|>",
    signs: "<think>",
    reasoning: THINK,
    calls: "<|tool_call|>[{\"name\": \"f\", \"arguments\": {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \
        \"c\": \"7\", \"d\": 7}}, {\"name\": \"f_all\", \"arguments\": {}}]",
};

const HERMES: Family = Family {
    signs: "",
    calls: "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"\\\"é\\\"\\n<\", \"b\": {\"x\": [1, null]}, \
        \"c\": \"7\", \"d\": 7}}\n</tool_call>\n<tool_call>\n{\"name\": \"f_all\", \"arguments\": {}}\n</tool_call>",
    ..QWEN_XML
};

/// The families whose arguments are not JSON.
pub const BARE: [Family; 5] = [QWEN_XML, GLM45, GLM47, DEEPSEEK_V32, GEMMA4];

pub fn all() -> impl Iterator<Item = Family> {
    BARE.into_iter().chain([DEEPSEEK_V3, DEEPSEEK_V31, KIMI, HARMONY, MISTRAL_NAMED, GRANITE, HERMES])
}
