//! Keeps tenants' ledgers on the workers, so that every router enforces one set of limits and holds none.
//!
//! Two workers keep each tenant's buckets, and a request must fit in both. So a limit outlives the loss or the restart of
//! either. They are asked in turn, so that the first decides between requests that race.

use baton_server::{Charge, LinkError, OverLimit};

use crate::cluster::Cluster;
use crate::store::{COPIES, in_rendezvous_order};

pub(crate) async fn charge(cluster: &Cluster, charge: &Charge) -> Result<(), OverLimit> {
    let (workers, mut charged) = (in_rendezvous_order(cluster, |url| charge.rank(url)), Vec::new());
    for worker in workers.iter().filter(|worker| !worker.is_down()) {
        match worker.link.charge(charge).await {
            Ok(Ok(())) => charged.push(worker),
            Ok(Err(refusal)) => {
                for worker in charged {
                    // A refund that is lost drains within a minute.
                    let _ = worker.link.charge(&charge.refund()).await;
                }
                return Err(refusal);
            }
            // A worker of an older version keeps no ledger.
            Err(LinkError::Incompatible(_)) => {}
            Err(_) => worker.poll_soon(),
        }
        if charged.len() == COPIES {
            break;
        }
    }
    Ok(())
}
