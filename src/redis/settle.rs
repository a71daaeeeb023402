//! Correcting a grant to its real cost, such that the correction is not lost.

use tokio::time::timeout;

use super::backlog::Delivery;
use super::client::{Client, too_much_debt};
use super::names::Names;
use super::request::{Op, OtherQuota, Request, Verdict, refund_of};
use crate::model::error::{Error, ErrorKind};
use crate::model::standing::Receipt;
use crate::sync::Arc;

impl Client {
    /// Starts the settlement, and waits for it until the time-out.
    pub(super) async fn settle(
        self: &Arc<Self>,
        key: &[u8],
        receipt: &Receipt,
        real_cost: u64,
    ) -> Result<(), Error> {
        let Some(delivery) = self.start_settling(key, receipt, real_cost)? else {
            return Ok(());
        };
        let deadline = self.batcher.exchange.timeout;
        if let Ok(Ok(result)) = timeout(deadline, delivery).await {
            return result;
        }
        let message = format!(
            "Redis did not confirm the settlement within {deadline:?}; it is still on its way, so do not repeat it"
        );
        Err(Error::new(ErrorKind::Timeout, message))
    }

    /// Has a grant made to cost `real_cost`, if it does not already. That acts under the quota that
    /// the key is stored under, and if the key is full or gone, under the receipt's plan if it has one.
    pub(super) fn start_settling(
        self: &Arc<Self>,
        key: &[u8],
        receipt: &Receipt,
        real_cost: u64,
    ) -> Result<Option<Delivery>, Error> {
        Names::check(key)?;
        let standing = receipt.standing();
        let brought = standing.has_plan.then(|| standing.quota());
        let plan = self.plans.for_call(key, brought.as_ref())?;
        let op = match (real_cost.checked_sub(receipt.cost()), plan.too_small_for(1)) {
            (None, _) => refund_of(receipt, receipt.cost() - real_cost),
            (Some(0), _) => return Ok(None),
            (Some(more), None) => Op::Charge(more),
            (Some(more), Some(closed)) => return Err(too_much_debt(&plan, closed, more, 0)),
        };
        Ok(Some(self.deliver(key, self.request(key, &plan, op)?)))
    }

    /// Has up to `tokens` of a grant given back.
    pub(super) fn give_back(self: &Arc<Self>, key: &[u8], receipt: &Receipt, tokens: u64) {
        // Only a key or a quota that Redis never granted can fail.
        drop(self.start_settling(key, receipt, receipt.cost().saturating_sub(tokens)));
    }

    /// Has a charge or a refund made that leaves the key on its quota. The key's next calls see it.
    pub(super) fn deliver(self: &Arc<Self>, key: &[u8], request: Request) -> Delivery {
        let request = Request {
            other_quota: OtherQuota::Keep,
            ..request
        };
        // Before, for the next call; after, for denials that were on their way.
        self.denials.forget(key);
        let (client, key) = (self.clone(), Arc::<[u8]>::from(key));
        self.batcher.backlog.deliver(Some(request.name.clone()), move || {
            let (client, key, request) = (client.clone(), key.clone(), request.clone());
            async move {
                let tokens = request.op.on_wire().tokens;
                let answer = client.batcher.clone().call_patiently(request).await?;
                client.denials.forget(&key);
                client.check(&answer)?;
                if answer.verdict != Verdict::DebtLimit {
                    return Ok(());
                }
                let room = answer.balance;
                let message = format!("cannot charge {tokens} more tokens: the key's limit on debt has room for {room}");
                Err(Error::new(ErrorKind::DebtLimit, message).into())
            }
        })
    }
}
