//! A model card, loaded: its tokenizer, vocabulary and chat template.

use std::sync::Arc;

use baton_budget::job::{self, Work};
use baton_request::{Failure, ModelCard, TokenId};
use tokenizers::Tokenizer;
use tokio::sync::Mutex;

use crate::Service;
use crate::text::{ByteLevelEncoder, ChatTemplate, Vocabulary};

/// Tokenizing takes far more memory than the text, so a suspiciously long text is first counted in pieces this big.
const PIECE_BYTES: usize = 16 << 10;
/// More bytes than a token of ordinary text has.
const SUSPICIOUS_BYTES_PER_TOKEN: usize = 8;

pub(crate) struct Model {
    pub card: Arc<ModelCard>,
    pub vocabulary: Vocabulary,
    /// The chat template, or why there is none. A model without one still serves completions.
    pub template: Result<ChatTemplate, String>,
    pub tokenizer: Arc<Tokenizer>,
    byte_level: Option<ByteLevelEncoder>,
}

impl Model {
    pub fn new(card: Arc<ModelCard>) -> Result<Self, String> {
        tokenizers::utils::parallelism::set_parallelism(false);
        let mut tokenizer = Tokenizer::from_bytes(&card.tokenizer).map_err(|error| error.to_string())?;
        // Settings left over from training would silently cut or pad prompts.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| error.to_string())?;
        let template = match &card.chat_template {
            Some(source) => ChatTemplate::new(source, &card, &|it| tokenizer.token_to_id(it).is_some())
                .map_err(|error| format!("the chat template of {} cannot be used: {error}", card.name)),
            None => Err(format!(
                "{} has no chat template; use /v1/completions, or start the server with --chat-template",
                card.name
            )),
        };
        let mut vocabulary = Vocabulary::new(&tokenizer, card.vocab_size)?;
        if let Ok(template) = &template {
            vocabulary.add_markers(&template.framing_texts(), &card.eos_ids);
        }
        Ok(Self {
            vocabulary,
            template,
            byte_level: ByteLevelEncoder::new(&tokenizer),
            tokenizer: Arc::new(tokenizer),
            card,
        })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, Failure> {
        if self.is_far_too_long(text)? {
            let bytes = text.len();
            let rest = format_args!(", but the prompt's {bytes} bytes make many more; shorten it");
            return Err(Failure::too_long("prompt", self.card.context_length as usize, rest));
        }
        self.tokenize(text, add_special_tokens)
    }

    /// Whether `text` is far too long, found at a cost that the context bounds.
    fn is_far_too_long(&self, mut text: &str) -> Result<bool, Failure> {
        let context = self.card.context_length as usize;
        if text.len() > context * self.vocabulary.longest {
            return Ok(true);
        }
        if text.len() <= PIECE_BYTES.max(context * SUSPICIOUS_BYTES_PER_TOKEN) {
            return Ok(false);
        }
        // A cut adds only a few tokens, so twice the context leaves no doubt.
        let mut tokens = 0;
        while !text.is_empty() && tokens <= 2 * context {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            tokens += self.tokenize(piece, false)?.len();
            text = rest;
        }
        Ok(tokens > 2 * context)
    }

    fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>, Failure> {
        job::checkpoint(Work::text(text.len()))?;
        let ids = match &self.byte_level {
            Some(encoder) => encoder.encode(&self.tokenizer, text, add_special_tokens),
            None => self.tokenizer.encode_fast(text, add_special_tokens).map(|encoding| encoding.get_ids().to_vec()),
        };
        match ids {
            Ok(mut ids) => {
                ids.shrink_to_fit();
                job::reserve(size_of_val(&ids[..])).map(|()| ids)
            }
            Err(error) => Err(Failure::invalid("prompt", format!("the prompt cannot be tokenized: {error}"))),
        }
    }
}

/// The service's model, loaded at first use: a worker that only a router talks to needs no tokenizer.
#[derive(Default)]
pub(crate) struct ModelSlot(Arc<Mutex<Option<Loaded>>>);

struct Loaded {
    card: Arc<ModelCard>,
    model: Result<Arc<Model>, String>,
}

impl ModelSlot {
    pub async fn get(&self, service: &dyn Service) -> Result<Arc<Model>, Failure> {
        let card = card(service).await?;
        let mut slot = Arc::clone(&self.0).lock_owned().await;
        let model = match &*slot {
            Some(loaded) if Arc::ptr_eq(&loaded.card, &card) => loaded.model.clone(),
            // The task holds the lock and fills the slot, so its work is kept even if this client leaves.
            _ => tokio::task::spawn_blocking(move || {
                slot.insert(Loaded { model: Model::new(Arc::clone(&card)).map(Arc::new), card }).model.clone()
            })
            .await
            .unwrap_or_else(|error| Err(error.to_string())),
        };
        model.map_err(|why| Failure::Unavailable(format!("the model's tokenizer cannot be used: {why}")))
    }
}

/// The service's model card, or the reason why it has none.
pub(crate) async fn card(service: &dyn Service) -> Result<Arc<ModelCard>, Failure> {
    if let Some(card) = service.card() {
        return Ok(card);
    }
    service.health().await?;
    service.card().ok_or_else(|| Failure::Unavailable("no worker has answered yet".into()))
}
