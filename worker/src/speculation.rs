//! The flags of speculative decoding.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use baton_daemon::count;
use baton_engine::{DraftConfig, DraftModel, EngineConfig};
use baton_models::Model;
use serde_json::Value;

/// A draft model must number this share of its tokens as the served model does. The rest may be special tokens.
const MIN_SHARED_TOKENS: f64 = 0.99;

/// Speculative decoding.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Speculation")]
pub struct SpeculationFlags {
    /// What drafts tokens: NGRAM, from the request's own text and grammar; STANDALONE, from a draft model too; or none.
    /// Drafts change no answer [default: STANDALONE with a draft model, and otherwise NGRAM]
    #[arg(long, value_name = "KIND", value_enum, ignore_case = true, hide_possible_values = true)]
    speculative_algorithm: Option<Algorithm>,
    /// A smaller model with the same tokenizer [default: the model's own layer for multi-token prediction]
    #[arg(long, alias = "speculative-draft-model", value_name = "MODEL")]
    speculative_draft_model_path: Option<String>,
    /// The most tokens that one step gives an answer. Fewer are drafted whenever that is faster
    #[arg(long, value_name = "TOKENS", default_value_t = 16, value_parser = count(1, 64))]
    speculative_num_draft_tokens: usize,
    /// Check every draft, even if that cannot pay
    #[arg(long, hide = true)]
    always_draft: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Algorithm {
    None,
    Ngram,
    Standalone,
    /// SGLang's other drafters. Of those, only a model's own MTP layer is run.
    #[value(aliases = ["eagle3", "nextn", "frozen_kv_mtp", "dflash", "dfly", "dspark", "uno"])]
    Eagle,
}

impl SpeculationFlags {
    fn algorithm(&self) -> Algorithm {
        let default =
            if self.speculative_draft_model_path.is_some() { Algorithm::Standalone } else { Algorithm::Ngram };
        self.speculative_algorithm.unwrap_or(default)
    }

    /// The settings, without a draft model.
    pub(crate) fn config(&self) -> DraftConfig {
        let max_draft = if self.algorithm() == Algorithm::None { 0 } else { self.speculative_num_draft_tokens - 1 };
        DraftConfig { max_draft, ignores_costs: self.always_draft, model: None }
    }

    /// Where the standalone draft model's files are, if there is one. It is downloaded unless it is cached.
    pub async fn locate_draft_model(&self) -> anyhow::Result<Option<PathBuf>> {
        let path = self.speculative_draft_model_path.as_ref().filter(|_| self.algorithm() == Algorithm::Standalone);
        let Some(path) = path else { return Ok(None) };
        Ok(Some(baton_models::locate(path).await.context("cannot find the draft model")?))
    }

    /// Gives `config` the draft model for `served`, on the rank that has the number `rank`.
    pub(crate) async fn add_draft_model(
        &self,
        config: &mut EngineConfig,
        served: &Model,
        rank: usize,
    ) -> anyhow::Result<()> {
        let mtp_obstacle = || match served.mtp().context("cannot read the layer for multi-token prediction")? {
            None => anyhow::Ok(Some("the checkpoint has no layer for multi-token prediction")),
            Some(_) => Ok((config.ranks.pp > 1).then_some("a layer for multi-token prediction needs --pp-size 1")),
        };
        let warn = |reason| {
            if rank == 0 {
                tracing::warn!("drafts come from NGRAM alone: {reason}");
            }
            None
        };
        config.drafts.model = match (self.algorithm(), self.speculative_draft_model_path.is_some()) {
            (Algorithm::None, _) | (Algorithm::Ngram, false) => None,
            (Algorithm::Standalone, true) if rank > 0 => None,
            (Algorithm::Standalone, true) => {
                let folder = self.locate_draft_model().await?.expect("it has a path");
                let small = Model::open(&folder).context("cannot open the draft model")?;
                check_tokens(&small, served)?;
                Some(DraftModel::Standalone(Arc::new(small)))
            }
            (Algorithm::Ngram | Algorithm::Eagle, true) => {
                warn("--speculative-draft-model-path is only for STANDALONE")
            }
            (Algorithm::Eagle, false) => mtp_obstacle()?.map_or(Some(DraftModel::Mtp), warn),
            (Algorithm::Standalone, false) => match mtp_obstacle()? {
                Some(obstacle) => bail!("STANDALONE needs a --speculative-draft-model-path, because {obstacle}"),
                None => Some(DraftModel::Mtp),
            },
        };
        Ok(())
    }
}

/// Refuses a draft model whose token ids mean other text. It would change no answer, but no draft would ever be right.
fn check_tokens(small: &Model, served: &Model) -> anyhow::Result<()> {
    let [small, served] = [small.card("")?.tokenizer, served.card("")?.tokenizer];
    if small == served {
        return Ok(());
    }
    let vocab = |text: &str| serde_json::from_str::<Value>(text).map(|mut it| it["model"]["vocab"].take());
    let (shared, all) = match (vocab(&small)?, vocab(&served)?) {
        (Value::Object(one), Value::Object(other)) => {
            (one.iter().filter(|&(token, id)| other.get(token) == Some(id)).count(), one.len().min(other.len()))
        }
        // A unigram model lists its tokens, each with its score.
        (Value::Array(one), Value::Array(other)) => {
            (one.iter().zip(&other).filter(|(one, other)| one[0] == other[0]).count(), one.len().min(other.len()))
        }
        _ => (0, 1),
    };
    ensure!(
        shared as f64 >= MIN_SHARED_TOKENS * all as f64,
        "the draft model has another tokenizer than the served model; take a smaller model of the same family"
    );
    Ok(())
}
