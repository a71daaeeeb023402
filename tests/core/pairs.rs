//! Plans, blocks, receipts, waiters, the cap, changes and restores, drawn together.
//!
//! Every quota has a daily limit that is never reached, which is the bill. The test keeps a ledger of
//! its own, and the two must agree whatever happens to the short limit beside it.

use fastrand::Rng;
use penstock::{
    Denied, Granted, KeyedLimiter, KeyedView, Limiter, MockClock, Quota, Receipt, acquire_all,
};

use crate::tasks::Tasks;
use crate::{ms, quota};

const QUOTAS: [&str; 8] = [
    "100/s burst 8 and 1M/day fixed",
    "200/s burst 12 queue 20 and 2M/day fixed",
    "8/60ms log block 90ms and 3M/day fixed",
    "1M/day fixed and 16/100ms log",
    "10/50ms sliding and 4M/day fixed",
    "9/40ms fixed block 50ms and 5M/day fixed",
    "4/20ms stepped burst 10 and 1M/day fixed",
    "200/s leaky queue 12 and 6M/day fixed",
];

static KEYS: [u32; 3] = [0, 1, 2];

/// What the test knows, which lasts through restarts.
struct World {
    rng: Rng,
    clock: MockClock,
    plans: Vec<Quota>,
    default: Quota,
    /// Under a cap, a key that was dropped may be billed for more, but never for less.
    is_capped: bool,
    spent: [u64; KEYS.len()],
    spent_globally: u64,
    /// The millisecond until which the test has blocked each key.
    blocked_until: [u64; KEYS.len()],
    strangers: u32,
    grants: usize,
}

#[derive(Clone, Copy)]
struct Call {
    key: usize,
    cost: u64,
    reserve: Option<u64>,
    is_joint: bool,
}

/// The limiters of one process, and the calls that are open on them.
struct Process<'a> {
    users: &'a KeyedLimiter<u32>,
    global: &'a Limiter,
    plans: &'a [Quota],
    tasks: Tasks<'a>,
    calls: Vec<Call>,
    ended: usize,
    receipts: Vec<(usize, Receipt)>,
}

impl World {
    fn limiter(&self) -> KeyedLimiter<u32> {
        let builder = KeyedLimiter::builder(self.default.clone()).clock(self.clock.clone());
        builder
            .max_keys(if self.is_capped { 16 } else { 10_000 })
            .build()
            .unwrap()
    }

    fn record(&mut self, call: Call, millis: u64) {
        assert!(
            millis >= self.blocked_until[call.key],
            "granted during a block"
        );
        self.spent[call.key] += call.cost;
        self.spent_globally += u64::from(call.is_joint) * call.cost;
        self.grants += 1;
    }
}

impl<'a> Process<'a> {
    fn view(&self, rng: &mut Rng, reserve: Option<u64>) -> KeyedView<'a, u32> {
        let view = self.users.with_quota(rng.choice(self.plans).unwrap());
        reserve.map_or(view, |reserve| view.background(reserve))
    }

    fn start(
        &mut self,
        call: Call,
        wait: impl Future<Output = Result<Granted, Denied>> + Send + 'a,
    ) {
        self.calls.push(call);
        self.tasks.spawn(wait);
    }

    fn step(&mut self, world: &mut World) {
        let (rng, now) = (&mut world.rng, self.tasks.now());
        let call = Call {
            key: rng.usize(..KEYS.len()),
            cost: rng.u64(1..5),
            reserve: (rng.u8(..4) == 0).then(|| rng.u64(..4)),
            is_joint: false,
        };
        let (users, view, key, cost) = (
            self.users,
            self.view(rng, call.reserve),
            &KEYS[call.key],
            call.cost,
        );
        match rng.u8(..40) {
            0..4 => {
                if let Ok(receipt) = view.try_acquire_refundable(key, cost) {
                    assert!(receipt.standing().iter().all(|limit| {
                        limit.limit().burst().saturating_sub(limit.used())
                            >= call.reserve.unwrap_or(0)
                    }));
                    self.receipts.push((call.key, receipt));
                    world.record(call, now);
                }
            }
            4 if users.try_acquire(key, cost).is_ok() => world.record(call, now),
            5 | 6 => self.start(call, view.acquire(key, cost)),
            7 => self.start(call, view.acquire_within(key, cost, ms(rng.u64(..100)))),
            8 => self.start(
                Call {
                    reserve: None,
                    ..call
                },
                users.acquire(key, cost),
            ),
            9 | 10 => {
                let global = self.global;
                let both = async move {
                    acquire_all(&[&global.claim(cost), &view.claim(key, cost)]).await
                };
                self.start(
                    Call {
                        is_joint: true,
                        ..call
                    },
                    both,
                );
            }
            11 => (rng.choice(self.tasks.pending()).into_iter())
                .for_each(|task| self.tasks.cancel(task)),
            12..15 if !self.receipts.is_empty() => {
                let (key, receipt) = self.receipts.swap_remove(rng.usize(..self.receipts.len()));
                let real_cost = rng.u64(..12);
                world.spent[key] = world.spent[key] + real_cost - receipt.cost();
                users.settle(&KEYS[key], receipt, real_cost).unwrap();
            }
            15 => {
                view.charge(key, cost).unwrap();
                world.spent[call.key] += cost;
            }
            16 => {
                let (millis, until) = (rng.u64(..80), &mut world.blocked_until[call.key]);
                users.block(key, ms(millis)).unwrap();
                *until = (now + millis).max(*until);
            }
            17 => {
                users.unblock(key);
                world.blocked_until[call.key] = 0;
            }
            18 => {
                world.default = rng.choice(self.plans).unwrap().clone();
                users.set_quota(world.default.clone()).unwrap();
            }
            19 if rng.u8(..4) == 0 => {
                let own = rng.choice(self.plans).unwrap();
                users.set_key_quota(key, own.clone()).unwrap();
            }
            19 => _ = users.remove_key_quota(key).unwrap(),
            20 => {
                for _ in 0..12 {
                    world.strangers += 1;
                    let stranger = &(100 + world.strangers);
                    assert_eq!(view.standing(stranger).unwrap().blocked_for(), None);
                    view.take_up_to(stranger, rng.u64(..9));
                }
            }
            21 => users.sweep(),
            22 if rng.u8(..4) == 0 => {
                let mut snapshot = Vec::new();
                users.save(&mut snapshot).unwrap();
                users.restore(&snapshot[..]).unwrap();
            }
            _ => self.tasks.run_until(now + rng.u64(..12)),
        }
    }

    fn check(&mut self, world: &mut World) {
        self.tasks.run();
        for &(task, millis, decision) in &self.tasks.ended[self.ended..] {
            if decision.is_ok() {
                world.record(self.calls[task], millis);
            }
        }
        self.ended = self.tasks.ended.len();
        let bill = |standing: &penstock::Standing| {
            let daily = standing
                .iter()
                .find(|limit| limit.limit().count() >= 1_000_000);
            daily.unwrap().used()
        };
        assert_eq!(bill(&self.global.standing()), world.spent_globally);
        for (index, key) in KEYS.iter().enumerate() {
            let (standing, spent) = (self.users.standing(key), world.spent[index]);
            let billed = bill(&standing);
            assert!(
                billed == spent || world.is_capped && billed > spent,
                "billed {billed} for {spent}"
            );
            let blocked_for = world.blocked_until[index].saturating_sub(self.tasks.now());
            assert!(
                standing.blocked_for().unwrap_or_default() >= ms(blocked_for),
                "a block is lost"
            );

            let pending = self
                .tasks
                .pending()
                .into_iter()
                .map(|task| self.calls[task]);
            let line: Vec<_> = pending.filter(|call| call.key == index).collect();
            if let Some(first) = line.iter().min_by_key(|call| call.reserve)
                && line.iter().all(|call| !call.is_joint)
            {
                let needs = first.cost + first.reserve.unwrap_or(0);
                let fits =
                    (standing.iter()).all(|limit| limit.used() + needs <= limit.limit().burst());
                assert!(
                    !fits || standing.blocked_for().is_some(),
                    "a waiter is left behind"
                );
            }
        }
    }
}

fn run(seed: u64) {
    let plans = QUOTAS.map(quota).to_vec();
    let mut world = World {
        rng: Rng::with_seed(seed),
        clock: MockClock::new(),
        default: plans[0].clone(),
        plans,
        is_capped: seed % 2 == 1,
        spent: [0; KEYS.len()],
        spent_globally: 0,
        blocked_until: [0; KEYS.len()],
        strangers: 0,
        grants: 0,
    };
    let global =
        Limiter::builder(quota("40/s burst 5 and 1M/day fixed")).clock(world.clock.clone());
    let (global, plans) = (&global.build().unwrap(), &world.plans.clone());
    let mut snapshot = Vec::new();
    for life in 0..3 {
        let users = &world.limiter();
        if life > 0 {
            users.restore(&std::mem::take(&mut snapshot)[..]).unwrap();
        }
        let mut process = Process {
            users,
            global,
            plans,
            tasks: Tasks::new(&world.clock),
            calls: Vec::new(),
            ended: 0,
            receipts: Vec::new(),
        };
        for _ in 0..400 {
            process.check(&mut world);
            process.step(&mut world);
        }
        // The last process lets every wait end. The others stop with theirs open.
        let deadline = process.tasks.now() + 20_000;
        while life == 2 && !process.tasks.pending().is_empty() {
            assert!(process.tasks.now() < deadline, "a wait never ends");
            process.tasks.run_until(process.tasks.now() + 20);
        }
        process.check(&mut world);
        users.save(&mut snapshot).unwrap();
    }
    assert!(world.grants > 50);
}

/// `PENSTOCK_SEEDS` makes it run for longer.
#[test]
fn the_bill_matches_the_ledger_and_every_wait_ends() {
    let seeds = std::env::var("PENSTOCK_SEEDS").map_or(40, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let outcome = std::panic::catch_unwind(|| run(seed));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
