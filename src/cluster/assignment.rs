//! Which worker holds which file: rendezvous hashing, with a bound on each worker's bytes.

use std::cmp::Reverse;

use url::Url;

use super::request::{FileVersion, stable_hash};

/// How far a worker may go beyond an even share before its smallest files go to their next choice.
const SLACK: f64 = 1.05;

/// Each worker's files, in their given order. It depends on nothing but the two sets.
pub(super) fn assign(files: &[FileVersion], workers: &[Url]) -> Vec<Vec<FileVersion>> {
    let total: u64 = files.iter().map(|file| file.size).sum();
    let limit = (total as f64 * SLACK / workers.len() as f64) as u64;
    let seeds: Vec<_> = workers.iter().map(|worker| stable_hash(worker.as_str())).collect();
    let mut order: Vec<_> =
        files.iter().enumerate().map(|(index, file)| (file.size, stable_hash(&file.path), index)).collect();
    order.sort_unstable_by_key(|&file| Reverse(file));

    let (mut loads, mut owners) = (vec![0; workers.len()], vec![0; files.len()]);
    for (size, hash, index) in order {
        // Of those that it would overfill, the emptiest is best.
        let merit = |&worker: &usize| (Reverse(limit.max(loads[worker] + size)), mix(hash ^ seeds[worker]));
        owners[index] = (0..workers.len()).max_by_key(merit).unwrap_or(0);
        loads[owners[index]] += size;
    }
    let mut shares = vec![Vec::new(); workers.len()];
    files.iter().zip(owners).for_each(|(file, owner)| shares[owner].push(file.clone()));
    shares
}

fn mix(word: u64) -> u64 {
    let product = u128::from(word) * 0x9E37_79B9_7F4A_7C15;
    product as u64 ^ (product >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(count: u64) -> Vec<FileVersion> {
        let file = |index| FileVersion {
            path: format!("t/{index}.parquet"),
            size: 1000 + mix(index) % 200,
            ..Default::default()
        };
        (0..count).map(file).collect()
    }

    fn workers(count: usize) -> Vec<Url> {
        (0..count).map(|index| format!("http://worker{index}:7000").parse().unwrap()).collect()
    }

    #[test]
    fn shares_are_even_with_few_files_too() {
        for (files, workers) in [(files(4), workers(4)), (files(12), workers(3)), (files(1000), workers(16))] {
            let counts: Vec<_> = assign(&files, &workers).iter().map(Vec::len).collect();
            assert_eq!(counts.iter().sum::<usize>(), files.len());
            assert!(counts.iter().all(|count| count * workers.len() * 10 <= files.len() * 11), "{counts:?}");
        }
    }

    #[test]
    fn the_order_of_workers_does_not_matter_and_a_new_one_moves_few_files() {
        let (files, mut workers) = (files(1000), workers(9));
        let (before, after) = (assign(&files, &workers[..8]), assign(&files, &workers));
        let stayed: usize =
            before.iter().zip(&after).map(|(old, new)| old.iter().filter(|file| new.contains(file)).count()).sum();
        assert!(stayed > 830, "{stayed}");
        workers.reverse();
        assert!(assign(&files, &workers).iter().rev().eq(&after));
    }
}
