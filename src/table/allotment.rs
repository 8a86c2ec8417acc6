//! Divides a device's memory among columns, a plane at a time.

/// With this many bits, a range leaves one row in 2,000 undecided.
const USEFUL_BITS: u32 = 12;
/// Past this, further bits hardly speed a filter up.
const AMPLE_BITS: u32 = 16;

#[derive(Clone, Default)]
pub(super) struct Demand {
    /// The bytes of each further bit.
    pub costs: Vec<u64>,
    /// The bits that the user asked for.
    pub explicit: Option<u32>,
    pub filtered: bool,
    /// Whether queries aggregate it or group by it, which takes every bit.
    pub computed: bool,
}

impl Demand {
    pub fn wanted_bits(&self) -> u32 {
        self.explicit.unwrap_or(u32::MAX).min(self.costs.len() as u32)
    }

    pub fn wanted_bytes(&self) -> u64 {
        self.costs[..self.wanted_bits() as usize].iter().sum()
    }
}

struct Allotment<'a> {
    demands: &'a [Demand],
    bits: Vec<u32>,
    room: u64,
}

impl Allotment<'_> {
    fn raise(&mut self, column: usize, bits: u32) {
        let bits = bits.min(self.demands[column].wanted_bits());
        let cost =
            self.demands[column].costs.get(self.bits[column] as usize..bits as usize).map(|costs| costs.iter().sum());
        if let Some(room) = cost.and_then(|cost| self.room.checked_sub(cost)) {
            (self.bits[column], self.room) = (bits, room);
        }
    }

    /// Raises the chosen columns evenly, up to `limit` bits.
    fn level(&mut self, limit: u32, chosen: impl Fn(&Demand) -> bool) {
        for bits in 1..=limit {
            (0..self.demands.len())
                .filter(|&column| chosen(&self.demands[column]))
                .for_each(|column| self.raise(column, bits));
        }
    }

    /// Makes the chosen columns whole, the cheapest first.
    fn complete(&mut self, chosen: impl Fn(&Demand) -> bool) {
        let mut columns: Vec<_> = (0..self.demands.len()).filter(|&column| chosen(&self.demands[column])).collect();
        columns.sort_by_key(|&column| self.demands[column].wanted_bytes());
        columns.into_iter().for_each(|column| self.raise(column, u64::BITS));
    }
}

/// The bits of each column within `room` bytes.
pub(super) fn allot(demands: &[Demand], room: u64) -> Vec<u32> {
    let mut allotment = Allotment { demands, bits: vec![0; demands.len()], room };
    allotment.level(u64::BITS, |demand| demand.explicit.is_some());
    allotment.level(USEFUL_BITS, |demand| demand.filtered);
    allotment.complete(|demand| demand.computed);
    allotment.level(AMPLE_BITS, |demand| demand.filtered);
    allotment.level(AMPLE_BITS, |_| true);
    allotment.complete(|_| true);
    allotment.level(u64::BITS, |_| true);
    allotment.bits
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(width: usize) -> Demand {
        Demand { costs: vec![10; width], ..Demand::default() }
    }

    #[test]
    fn everything_is_whole_where_it_fits() {
        assert_eq!(allot(&[column(32), column(5)], 370), [32, 5]);
    }

    #[test]
    fn unused_columns_share_evenly() {
        assert_eq!(allot(&[column(32), column(32), column(3)], 230), [10, 10, 3]);
    }

    #[test]
    fn explicit_bits_come_first_then_filters_then_measures() {
        let demands = [
            column(32),
            Demand { computed: true, ..column(20) },
            Demand { filtered: true, ..column(32) },
            Demand { explicit: Some(7), ..column(32) },
        ];
        assert_eq!(allot(&demands, 150), [0, 0, 8, 7]);
        assert_eq!(allot(&demands, 410), [0, 20, 14, 7]);
    }
}
