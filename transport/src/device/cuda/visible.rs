//! `CUDA_VISIBLE_DEVICES`, applied to NVML's list.

use super::nvml::Card;

/// Whether the value leaves no device, whatever the machine has.
pub fn hides_everything(filter: &str) -> bool {
    let first = filter.trim_start();
    !first.starts_with("GPU-") && !first.starts_with("MIG-") && leading_number(first).is_none()
}

/// The positions in `cards` of the visible devices, or `None` if only the driver can tell.
pub fn select(cards: &[Card], filter: Option<&str>) -> Option<Vec<usize>> {
    let mut chosen = Vec::new();
    if filter.is_none() {
        chosen.extend(0..cards.len());
    }
    for item in filter
        .iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
    {
        let position = if item.starts_with("MIG-") {
            return None;
        } else if item.starts_with("GPU-") {
            let uuids: Option<Vec<_>> = cards.iter().map(|card| card.uuid.as_ref()).collect();
            let uuids = uuids?;
            let mut matches = (0..uuids.len()).filter(|&i| uuids[i].starts_with(item));
            matches.next().filter(|_| matches.next().is_none())
        } else {
            leading_number(item).filter(|&number| number < cards.len())
        };
        match position {
            Some(position) if chosen.contains(&position) => return Some(Vec::new()),
            Some(position) => chosen.push(position),
            None => break,
        }
    }
    let is_split = chosen.iter().any(|&position| cards[position].has_mig);
    (!is_split).then_some(chosen)
}

/// Reads as `strtoul` does, so `1gpu2` is 1.
fn leading_number(item: &str) -> Option<usize> {
    let item = item.strip_prefix('+').unwrap_or(item);
    item.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards() -> [Card; 3] {
        ["GPU-aa01", "GPU-aa02", "GPU-bb03"].map(|uuid| Card {
            uuid: Some(uuid.into()),
            ..Card::default()
        })
    }

    #[test]
    fn the_list_is_read_as_the_driver_reads_it() {
        assert_eq!(select(&cards(), None).unwrap(), [0, 1, 2]);
        for (filter, expected) in [
            ("", &[][..]),
            ("-1", &[]),
            ("2, 0", &[2, 0]),
            ("1gpu2,2", &[1, 2]),
            ("0,-1,1", &[0]),
            ("0,7,1", &[0]),
            ("0,1,0", &[]),
            ("GPU-b,GPU-aa02", &[2, 1]),
            ("GPU-b,GPU-aa,GPU-aa01", &[2]),
            ("GPU-c", &[]),
            ("GPU-b,GPU-bb", &[]),
        ] {
            assert_eq!(
                select(&cards(), Some(filter)).unwrap(),
                expected,
                "{filter}"
            );
            assert!(expected.is_empty() || !hides_everything(filter), "{filter}");
        }
        assert!(["", "-1", "none"].into_iter().all(hides_everything));
    }

    #[test]
    fn mig_is_left_to_the_driver() {
        let mut cards = cards();
        assert_eq!(select(&cards, Some("MIG-1234")), None);
        cards[1].has_mig = true;
        assert_eq!(select(&cards, None), None);
        assert_eq!(select(&cards, Some("0")), Some(vec![0]));
    }
}
