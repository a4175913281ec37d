use std::collections::BTreeMap;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use profcol_model::testing::{described, random_profiles};
use profcol_model::{Profiles, Value};
use prost::Message;

use crate::otlp::{self, Layout};
use crate::schema::{self, PROFILES, from_json, to_json};
use crate::wire::Writer;
use crate::{DecodeError, pprof};

#[test]
fn protobuf_keeps_everything_also_through_prost() {
    for seed in 0..300 {
        let batch = random_profiles(seed);
        let through_prost =
            ExportProfilesServiceRequest::decode(&*otlp::encode(&batch)).unwrap().encode_to_vec();
        assert_eq!(otlp::decode(&through_prost).unwrap().profiles, batch, "seed {seed}");
    }
}

#[test]
fn json_keeps_everything() {
    for seed in 0..300 {
        let batch = random_profiles(seed);
        let json = to_json(&PROFILES, &otlp::encode(&batch)).unwrap();
        assert_eq!(
            otlp::decode_current(&from_json(&PROFILES, &json).unwrap()).unwrap(),
            batch,
            "seed {seed}"
        );
    }
}

fn totals(batch: &Profiles) -> BTreeMap<String, i64> {
    let mut totals = BTreeMap::new();
    for (_, _, profile) in batch.iter() {
        for sample in profile.samples.iter() {
            let frames: Vec<_> = batch.dictionary.frames(sample.stack).collect();
            let key = format!("{} {frames:?}", batch.dictionary.string(profile.sample_type.kind));
            *totals.entry(key).or_default() += sample.total();
        }
    }
    totals.retain(|_, total| *total != 0);
    totals
}

#[test]
fn pprof_keeps_the_total_of_each_stack() {
    for seed in 0..200 {
        let batch = random_profiles(seed);
        let once = pprof::decode(&pprof::encode(&batch), 1 << 20).unwrap();
        assert_eq!(totals(&once), totals(&batch), "seed {seed}");
        let twice = pprof::decode(&pprof::encode(&once), 1 << 20).unwrap();
        assert_eq!(totals(&twice), totals(&once), "seed {seed}");
    }
}

#[test]
fn damaged_input_is_refused_or_safe_to_use() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for seed in 0..3000 {
        let batch = random_profiles(seed % 20);
        let mut plain_pprof = Vec::new();
        let gzipped = pprof::encode(&batch);
        std::io::copy(&mut flate2::read::GzDecoder::new(&*gzipped), &mut plain_pprof).unwrap();
        let [protobuf, plain_pprof] = [otlp::encode(&batch), plain_pprof].map(|mut bytes| {
            let at = rng.usize(..bytes.len());
            if rng.u8(..8) == 0 {
                bytes.truncate(at)
            } else {
                bytes[at] = rng.u8(..)
            }
            bytes
        });
        for result in [otlp::decode(&protobuf).map(|d| d.profiles), pprof::decode(&plain_pprof, 1 << 20)] {
            match result {
                Ok(batch) => assert_eq!(described([&batch.compacted()]).len(), batch.sample_count()),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 1000, "{refused}");
}

/// A request with one profile, two attributes of different keys, one link and one stack.
fn request(profile: impl FnOnce(&mut Writer)) -> Vec<u8> {
    let mut w = Writer::default();
    w.message(1, |w| w.message(2, |w| w.message(2, profile)));
    w.message(2, |w| {
        ["", "a", "b"].iter().for_each(|text| w.always_bytes(5, text));
        (0..3u8).for_each(|key| w.message(6, |w| w.number(1, key)));
        (0..2).for_each(|n| w.message(4, |w| w.bytes(2, &[7; 8][..8 * n])));
        (0..2).for_each(|n| w.message(7, |w| w.indices(1, &[0u8][..n])));
    });
    w.0
}

fn sample(field_2: &[u32], timestamps: &[u64], more: impl FnOnce(&mut Writer)) -> impl FnOnce(&mut Writer) {
    move |w| {
        w.message(2, |w| {
            w.number(1, 1u8);
            w.indices(2, field_2);
            more(w);
            w.packed_fixed64(5, timestamps);
        })
    }
}

#[test]
fn layouts_are_told_apart() {
    let read = |request: Vec<u8>| {
        let decoded = otlp::decode(&request).unwrap();
        let first = decoded.profiles.iter().next().unwrap().2.samples.get(0);
        (decoded.layout, decoded.was_ambiguous, first.values.to_vec(), first.attributes.len(), first.link.0)
    };
    let (old, new) = (Layout::V1_9, Layout::V1_10);
    assert_eq!(read(request(sample(&[2], &[], |w| w.indices(4, &[9u8])))), (new, false, vec![9], 1, 0));
    assert_eq!(read(request(sample(&[2], &[5], |w| w.number(3, 1u8)))), (new, false, vec![], 1, 1));
    assert_eq!(read(request(sample(&[2], &[], |_| {}))), (old, false, vec![2], 0, 0));
    assert_eq!(read(request(sample(&[2], &[5], |w| w.indices(3, &[1u8])))), (old, false, vec![2], 1, 0));
    assert_eq!(read(request(sample(&[2], &[5], |w| w.number(4, 1u8)))), (old, false, vec![2], 0, 1));
    assert_eq!(read(request(sample(&[1, 2], &[5], |_| {}))), (new, false, vec![], 2, 0));
    assert_eq!(read(request(sample(&[2], &[5], |_| {}))), (new, true, vec![], 1, 0));
    assert_eq!(read(request(sample(&[500], &[5], |_| {}))), (old, true, vec![500], 0, 0));
    assert_eq!(read(request(sample(&[1, 1], &[5, 6], |_| {}))), (old, true, vec![1, 1], 0, 0));
}

#[test]
fn the_profile_of_1_8_is_read_with_its_comments() {
    let decoded = otlp::decode(&request(|w| {
        sample(&[2], &[5], |_| {})(w);
        w.indices(7, &[2u8]);
        w.bytes(8, [3; 16]);
        w.number(9, 4u8);
        w.bytes(10, "pprof");
        w.bytes(11, "payload");
        w.indices(12, &[1u8]);
    }));
    let otlp::Decoded { profiles, layout, .. } = decoded.unwrap();
    let p = profiles.iter().next().unwrap().2;
    assert_eq!((layout, p.id, p.dropped_attributes), (Layout::V1_8, Some([3; 16]), 4));
    assert_eq!((&*p.original_format, &*p.original_payload), ("pprof", &b"payload"[..]));
    assert_eq!(p.samples.get(0).values, [2]);
    let attributes: Vec<_> = profiles.dictionary.entries(&p.attributes).collect();
    assert_eq!(
        attributes,
        [("a", &Value::Empty), ("pprof.profile.comment", &Value::Array(vec!["b".into()]))]
    );
}

#[test]
fn refusals_name_their_cause() {
    let error = |request: &[u8]| otlp::decode(request).unwrap_err().to_string();
    let bad_link = request(sample(&[], &[5], |w| w.signed(3, -1)));
    assert_eq!(error(&bad_link), "link index -1 is out of range: the table has 2 entries");
    assert!(error(&bad_link[..bad_link.len() - 1]).contains("truncated"));
    assert!(error(&request(|w| w.indices(3, &[1u8]))).contains("before OTLP 1.8"));
    let json = |text: &str| from_json(&PROFILES, text.as_bytes()).unwrap_err().to_string();
    assert!(
        json(r#"{"resourceProfiles":[{"scopeProfiles":[{"profiles":[{"sampleType":[]}]}]}]}"#)
            .contains("1.8")
    );
    assert!(json(r#"{"dictionary":{"linkTable":[{"spanId":"xy"}]}}"#).contains("16 hex digits for `spanId`"));
    assert!(json(r#"{"resourceProfiles":{}}"#).contains("a list for `resourceProfiles`"));
    assert!(pprof::decode(b"heap profile: 1: 2", 99).unwrap_err().to_string().contains("this is text"));
}

#[test]
fn json_reads_in_the_spellings_that_senders_use() {
    let clean = r#"{"resourceSpans":[{"scopeSpans":[{"spans":[{"spanId":"0102030405060a0b","kind":2,"endTimeUnixNano":"7"}]}]}]}"#;
    let other = "\u{feff}{\"resource_spans\":[{\"new\":[1],\"scopeSpans\":[{\"scope\":null,\r\n\
                 \"spans\":[{\"span_id\":\"0102030405060A0B\",\"kind\":\"SPAN_KIND_SERVER\",\"endTimeUnixNano\":7}]}]}]}";
    let protobuf = from_json(&schema::TRACES, other.as_bytes()).unwrap();
    assert_eq!(String::from_utf8(to_json(&schema::TRACES, &protobuf).unwrap()).unwrap(), clean);
}

#[test]
fn small_requests_cannot_cost_much() {
    let too_large = |result: Result<(), DecodeError>| matches!(result, Err(DecodeError::TooLarge(_)));
    let mut empty_items = Writer::default();
    empty_items.message(1, |w| w.message(2, |w| (0..500_000).for_each(|_| w.always_bytes(2, ""))));
    empty_items.always_bytes(2, "");
    assert!(too_large(otlp::decode(&empty_items.0).map(drop)));
    assert!(too_large(schema::check_cost(&schema::TRACES, &empty_items.0)));

    let mut shared_stack = request(|w| (0..50_000).for_each(|_| w.message(2, |w| w.number(1, 2u8))));
    let mut more = Writer::default();
    more.message(2, |w| w.message(7, |w| w.indices(1, &[0u8; 50_000])));
    shared_stack.extend(more.0);
    assert!(too_large(otlp::decode(&shared_stack).map(drop)));

    fn nest(w: &mut Writer, depth: usize) {
        (0..depth.min(1)).for_each(|_| w.message(5, |w| w.message(1, |w| nest(w, depth - 1))));
    }
    let mut deep = Writer::default();
    deep.message(1, |w| w.message(1, |w| w.message(1, |w| w.message(2, |w| nest(w, 50)))));
    assert_eq!(otlp::decode(&deep.0).map(drop), Err(DecodeError::Nesting(24)));
    assert_eq!(schema::check_cost(&schema::LOGS, &deep.0), Err(DecodeError::Nesting(24)));
}
