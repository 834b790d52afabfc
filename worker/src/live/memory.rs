//! Gives a worker's memory back to the system, for a trainer on the same device, and takes it again.

use baton_engine::Loadable;
use baton_server::Memory;

use super::{LiveModel, POLL_INTERVAL, Served};

impl LiveModel {
    /// Requests in progress are retracted, and wait with any new ones until the memory is back.
    pub(super) async fn release(&self, asked: Memory) -> Result<(), String> {
        let catalog = self.served().catalog.clone();
        let (weights, pool) = (asked.weights && catalog.has_weights, asked.kv_cache && catalog.has_pool);
        if !weights && !pool {
            return Ok(());
        }
        if weights {
            // Answers on older weights end first. If they are stopped, the scheduler moves them to the current ones.
            self.publish(|served| served.catalog.former_epoch = None);
            let is_stopped = self.served().is_paused || !catalog.has_pool;
            self.until(|stats| is_stopped || stats.retired == 0).await;
        }
        self.publish(|Served { catalog, .. }| {
            (catalog.has_weights, catalog.has_pool) = (catalog.has_weights && !weights, catalog.has_pool && !pool);
        });
        self.engine.retract();
        self.until(|stats| stats.running + stats.steps + stats.unloading == 0 && (!weights || stats.retired == 0))
            .await;
        if pool && let Err(why) = self.release_pool().await {
            self.engine.resume_pool().await?;
            self.publish(|served| (served.catalog.has_weights, served.catalog.has_pool) = (catalog.has_weights, true));
            return Err(why);
        }
        if weights {
            self.engine.unload(Loadable::Weights(catalog.epoch.id)).await;
        }
        Ok(())
    }

    async fn release_pool(&self) -> Result<(), String> {
        while !self.engine.flush().await.map_err(|stopped| stopped.to_string())? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.engine.release_pool().await
    }

    pub(super) async fn resume_pool(&self, asked: Memory) -> Result<(), String> {
        if asked.kv_cache && !self.served().catalog.has_pool {
            self.engine.resume_pool().await?;
            self.publish(|served| served.catalog.has_pool = true);
        }
        Ok(())
    }
}
