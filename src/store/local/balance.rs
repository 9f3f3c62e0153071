//! Spreading partitions evenly over members, moving as few as possible.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Changes `targets`, each partition's member, so that shares differ by at most one.
pub(super) fn balance(targets: &mut [Option<u64>], members: impl Iterator<Item = u64>) {
    let mut held: BTreeMap<u64, usize> = members.map(|member| (member, 0)).collect();
    for target in targets.iter_mut() {
        match target.and_then(|member| held.get_mut(&member)) {
            Some(count) => *count += 1,
            None => *target = None,
        }
    }
    if held.is_empty() {
        return;
    }

    // The larger shares go to those who hold most, since they then give up least.
    let mut ranked: Vec<_> = held.into_iter().collect();
    ranked.sort_by_key(|&(_, count)| Reverse(count));
    let (share, larger) = (targets.len() / ranked.len(), targets.len() % ranked.len());
    let quota = |(rank, &(member, _))| (member, share + usize::from(rank < larger));
    let mut room: BTreeMap<u64, usize> = ranked.iter().enumerate().map(quota).collect();

    for target in targets.iter_mut() {
        match target.and_then(|member| room.get_mut(&member)) {
            Some(left) if *left > 0 => *left -= 1,
            _ => *target = None,
        }
    }
    let places = room.into_iter();
    let places = places.flat_map(|(member, left)| std::iter::repeat_n(member, left));
    let free = targets.iter_mut().filter(|target| target.is_none());
    for (target, member) in free.zip(places) {
        *target = Some(member);
    }
}

#[cfg(test)]
mod tests {
    use super::balance;

    fn shares(targets: &[Option<u64>], members: &[u64]) -> Vec<usize> {
        let share = |member| targets.iter().filter(|t| **t == Some(member)).count();
        members.iter().copied().map(share).collect()
    }

    fn moved(before: &[Option<u64>], after: &[Option<u64>]) -> usize {
        before.iter().zip(after).filter(|(a, b)| a != b).count()
    }

    #[test]
    fn a_join_moves_only_the_smallest_share_and_a_leave_only_the_leavers() {
        for partitions in 1..=20 {
            let (mut targets, mut members) = (vec![None; partitions], vec![]);
            for member in 0..9 {
                let before = targets.clone();
                members.push(member);
                balance(&mut targets, members.iter().copied());
                assert_eq!(moved(&before, &targets), partitions / members.len());
            }
            while members.len() > 1 {
                let before = targets.clone();
                let left = members.remove(members.len() / 3);
                balance(&mut targets, members.iter().copied());
                assert_eq!(moved(&before, &targets), shares(&before, &[left])[0]);
                let shares = shares(&targets, &members);
                assert_eq!(shares.iter().sum::<usize>(), partitions);
                assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
            }
        }
    }
}
