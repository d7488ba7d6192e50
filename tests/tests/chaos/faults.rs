//! The faults of a run. They follow from the seed alone; when each one lands in the fleet's work is up to the machine.

use crate::NODES;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    KillAgent,
    KillLauncher,
    /// Both at once, and the node stays down for a while.
    KillNode,
    FreezeNode,
    CutNode,
    BlockUdp,
    FillNode,
    EditFile,
    DeleteFile,
    KillCoordinator,
    FreezeCoordinator,
    CutCoordinator,
    FillCoordinator,
    /// This and the rest are the operator's orders.
    ApplyInWaves,
    ApplyAtOnce,
    ApplyRemoval,
    ApplyInvalid,
    ApplyFailingTrigger,
    Rollback,
    Upgrade,
    UpgradeToFaulty,
}

/// Faults are dealt from this deck, so that a run of its length has each kind.
const DECK: [(Kind, usize); 21] = [
    (Kind::KillAgent, 5),
    (Kind::KillLauncher, 4),
    (Kind::KillNode, 5),
    (Kind::FreezeNode, 4),
    (Kind::CutNode, 6),
    (Kind::BlockUdp, 2),
    (Kind::FillNode, 6),
    (Kind::EditFile, 7),
    (Kind::DeleteFile, 4),
    (Kind::KillCoordinator, 1),
    (Kind::FreezeCoordinator, 1),
    (Kind::CutCoordinator, 1),
    (Kind::FillCoordinator, 1),
    (Kind::ApplyInWaves, 3),
    (Kind::ApplyAtOnce, 3),
    (Kind::ApplyRemoval, 2),
    (Kind::ApplyInvalid, 1),
    (Kind::ApplyFailingTrigger, 1),
    (Kind::Rollback, 1),
    (Kind::Upgrade, 1),
    (Kind::UpgradeToFaulty, 1),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    /// Not every kind uses these.
    pub node: usize,
    /// How many further faults it lasts.
    pub lasts: usize,
    pub coin: bool,
}

/// SplitMix64, so that a seed means the same run for ever.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }
}

pub fn plan(seed: u64, count: usize) -> Vec<Fault> {
    let (mut dice, mut deck, mut truce) = (Dice(seed), Vec::<Kind>::new(), 0_usize);
    let mut deal = || {
        if deck.is_empty() {
            deck.extend(DECK.iter().flat_map(|(kind, cards)| std::iter::repeat_n(*kind, *cards)));
        }
        // An order that is superseded at once tries nothing, so the next one waits while the deck has other cards.
        let is_welcome = |card: &usize| truce == 0 || deck[*card] < Kind::ApplyInWaves;
        let welcome = Vec::from_iter((0..deck.len()).filter(is_welcome));
        let card = if welcome.is_empty() { dice.below(deck.len()) } else { welcome[dice.below(welcome.len())] };
        let kind = deck.swap_remove(card);
        truce = match kind {
            Kind::Upgrade | Kind::UpgradeToFaulty => 12,
            Kind::ApplyInvalid | Kind::ApplyFailingTrigger => 4,
            _ => truce.max(1) - 1,
        };
        let longest = match kind {
            Kind::KillCoordinator | Kind::FreezeCoordinator | Kind::CutCoordinator | Kind::FillCoordinator => 5,
            // Now and then long enough for a node to count as offline.
            _ if dice.below(16) == 0 => 90,
            // A wave waits for its slowest node, so with more trouble than this hardly any change would go out.
            _ => 8,
        };
        Fault { kind, node: dice.below(NODES), lasts: 1 + dice.below(longest), coin: dice.below(2) == 0 }
    };
    (0..count).map(|_| deal()).collect()
}

#[test]
fn a_seed_gives_one_plan_and_the_short_run_has_every_kind() {
    assert_eq!(plan(7, 100)[..60], plan(7, 60));
    assert_ne!(plan(7, 60), plan(8, 60));
    assert!(DECK.iter().all(|(kind, _)| plan(7, 60).iter().any(|fault| fault.kind == *kind)));
}
