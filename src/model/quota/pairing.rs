//! Which old limit each new one continues when a quota changes.

use core::cmp::Ordering;

use smallvec::SmallVec;

use super::limit::Limit;

type Indices = SmallVec<[usize; 8]>;

/// Sets `sources[i]` to the index of the old limit that `new[i]` continues.
///
/// An unchanged limit continues itself. If as many old limits are left as new ones, they pair off.
/// Otherwise each takes the old limit of the nearest period. The written order does not matter.
pub(super) fn pair(new: &[Limit], old: &[Limit], sources: &mut [Option<usize>]) {
    let mut old_left: Indices = (0..old.len()).collect();
    let mut new_left = Indices::new();
    for (index, limit) in new.iter().enumerate() {
        match old_left.iter().position(|&at| old[at].same_state(limit)) {
            Some(at) => sources[index] = Some(old_left.remove(at)),
            None => new_left.push(index),
        }
    }
    if old_left.len() != new_left.len() {
        for index in new_left {
            sources[index] = nearest(&new[index], old);
        }
        return;
    }

    let by_kind = |l: &Limit| (l.family(), l.period, l.count, l.burst);
    old_left.sort_by_key(|&at| by_kind(&old[at]));
    new_left.sort_by_key(|&at| by_kind(&new[at]));
    let mut pairs = new_left.iter().zip(&old_left);
    if !pairs.all(|(&to, &from)| new[to].family() == old[from].family()) {
        old_left.sort_by_key(|&at| old[at].period);
        new_left.sort_by_key(|&at| new[at].period);
    }
    for (to, from) in new_left.into_iter().zip(old_left) {
        sources[to] = Some(from);
    }
}

/// The old limit whose period is nearest by ratio. A tie goes to the same limit, then to the same
/// kind, and then to the longer period and larger burst, which remember more.
pub(crate) fn nearest(limit: &Limit, old: &[Limit]) -> Option<usize> {
    let ratio = |other: &Limit| {
        let (a, b) = (u128::from(limit.period), u128::from(other.period));
        (a.max(b), a.min(b))
    };
    let merit = |other: &Limit| {
        let alike = (other.same_state(limit), other.family() == limit.family());
        (alike, other.period, other.burst, other.count)
    };
    let nearer = |a: &Limit, b: &Limit| -> Ordering {
        let ((a_long, a_short), (b_long, b_short)) = (ratio(a), ratio(b));
        let by_ratio = (a_long * b_short).cmp(&(b_long * a_short));
        by_ratio.then_with(|| merit(b).cmp(&merit(a)))
    };
    (0..old.len()).min_by(|&a, &b| nearer(&old[a], &old[b]))
}

#[cfg(test)]
mod tests {
    use crate::Quota;

    #[test]
    fn each_limit_continues_the_right_one() {
        let cases: [(&str, &str, &[usize]); 9] = [
            ("2000/s and 1000/day", "1000/day and 5000/week", &[1, 0]),
            ("5/s and 9/h log", "8/min log and 6/day", &[1, 0]),
            ("5/s log and 9/h", "8/day fixed and 6/min sliding", &[1, 0]),
            ("5/s and 9/day", "6/h", &[1]),
            ("5/s and 9/day", "6/min", &[0]),
            ("5/s", "5/s and 9/day", &[0, 0]),
            ("5/s and 9/day", "7/week and 5/s and 8/2s", &[1, 0, 0]),
            ("1/s and 1/4s", "1/2s", &[1]),
            (
                "9/h and 5/s burst 1",
                "5/s leaky queue 3 block 1h and 9/ms",
                &[1, 0],
            ),
        ];
        let quota = |text: &str| text.parse::<Quota>().unwrap();
        for (old, new, expected) in cases {
            let sources = quota(new).predecessors(&quota(old));
            let expected = expected.iter().copied().map(Some);
            assert!(
                sources.iter().copied().eq(expected),
                "{old} to {new}: {sources:?}"
            );
        }
        assert_eq!(quota("5/s").predecessors(&Quota::unlimited())[..], [None]);
        assert!(Quota::unlimited().predecessors(&quota("5/s")).is_empty());
    }
}
