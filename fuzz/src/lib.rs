//! A mutator for inputs that are lines of JSON. Changes of single bytes mostly break the syntax, and
//! so seldom reach the code behind it.

use fastrand::Rng;
use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// Changes a value in a line or moves whole lines, and leaves a third of the turns to libFuzzer.
pub fn mutate_json(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut rng = Rng::with_seed(seed.into());
    let text = str::from_utf8(&data[..size]).ok();
    let mutated = match rng.u8(..6) {
        0 | 1 => None,
        2 => text.and_then(|text| move_lines(text, &mut rng)),
        _ => text.and_then(|text| change_value(text, &mut rng)),
    };
    let Some(mutated) = mutated.filter(|mutated| mutated.len() <= max_size) else {
        return fuzzer_mutate(data, size, max_size);
    };
    data[..mutated.len()].copy_from_slice(mutated.as_bytes());
    mutated.len()
}

/// Repeats, drops or swaps lines, or the events of a stream.
fn move_lines(text: &str, rng: &mut Rng) -> Option<String> {
    let end = if text.contains("\n\n") { "\n\n" } else { "\n" };
    let mut lines: Vec<_> = text.split_inclusive(end).collect();
    shuffle(&mut lines, rng)?;
    Some(lines.concat())
}

fn shuffle<T: Clone>(items: &mut Vec<T>, rng: &mut Rng) -> Option<()> {
    let (from, to) = (rng.choice(0..items.len())?, rng.usize(..items.len()));
    match rng.u8(..3) {
        0 => items.insert(to, items[from].clone()),
        1 => drop(items.remove(from)),
        _ => items.swap(from, to),
    }
    Some(())
}

fn change_value(text: &str, rng: &mut Rng) -> Option<String> {
    let objects: Vec<_> = text.lines().filter_map(|line| line.get(line.find('{')?..)).collect();
    let old = *rng.choice(&objects)?;
    let mut root: Value = serde_json::from_str(old).ok()?;
    let mut donor: Value = serde_json::from_str(rng.choice(&objects)?).ok()?;
    let gift = pick(&mut donor, rng).take();
    match (pick(&mut root, rng), gift, rng.u8(..4)) {
        (Value::Object(fields), Value::Object(others), 0 | 1) => fields.extend(rng.choice(others)),
        (Value::Object(fields), _, 0..3) => {
            drop(fields.remove(&rng.choice(fields.keys())?.clone()))
        }
        (Value::Array(items), _, 0..3) => shuffle(items, rng)?,
        (Value::String(text), _, 0 | 1) => *text = change_text(text),
        (value, gift, 0..3) if rng.bool() => *value = gift,
        (value, ..) => {
            let odd = json!([null, true, 0, 1, 2, -1, 1.0, u64::MAX, "", " ", "{", "{}", [], {}]);
            *value = rng.choice(odd.as_array()?)?.clone();
        }
    }
    let start = old.as_ptr().addr() - text.as_ptr().addr();
    Some(format!("{}{root}{}", &text[..start], &text[start + old.len()..]))
}

/// Mostly a leaf, and sometimes what holds it.
fn pick<'a>(value: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len()));
    let Some(at) = rng.choice(0..count.unwrap_or(0)).filter(|_| rng.u8(..6) > 0) else {
        return value;
    };
    match value.as_object().and_then(|fields| fields.keys().nth(at).cloned()) {
        Some(name) => pick(&mut value[name], rng),
        None => pick(&mut value[at], rng),
    }
}

/// Through libFuzzer, which knows the dictionary and the words that the code compares with.
fn change_text(text: &str) -> String {
    let mut bytes = [text.as_bytes(), &[0; 64]].concat();
    let room = bytes.len();
    let size = fuzzer_mutate(&mut bytes, text.len(), room);
    String::from_utf8_lossy(&bytes[..size]).into_owned()
}
