use std::sync::Arc;

use profcol_model::{
    DictionaryBuilder, Function, Line, Location, Profile, Profiles, Resource, ResourceProfiles, Sample,
    Samples, ScopeProfiles,
};

use super::*;

const SECOND: u64 = 1_000_000_000;

/// Ticks of 10 ns each. A stack is written from its root, and each tick is given by its second.
fn ticks(service: &str, stacks: &[(&str, &[u64])]) -> Profiles {
    let (mut builder, mut samples) = (DictionaryBuilder::default(), Samples::default());
    for (line, (names, seconds)) in (1..).zip(stacks) {
        let locations = names.rsplit(';').map(|name| {
            let function = Function { name: builder.string(name), ..Function::default() };
            let lines = [Line { function: builder.function(function), line, column: 0 }];
            builder.location(Location { lines: &lines, ..Location::default() })
        });
        let (locations, timestamps): (Vec<_>, Vec<_>) =
            (locations.collect(), seconds.iter().map(|it| it * SECOND).collect());
        samples.push(Sample {
            stack: builder.stack(&locations),
            timestamps: &timestamps,
            ..Sample::default()
        });
    }
    let profile = Profile {
        sample_type: builder.value_type("samples", "count"),
        period_type: builder.value_type("cpu", "nanoseconds"),
        period: 10,
        samples: Arc::new(samples),
        ..Profile::default()
    };
    let mut resource = Resource::default();
    resource.attributes.set("service.name", service);
    let scopes = vec![ScopeProfiles { profiles: vec![profile], ..ScopeProfiles::default() }];
    Profiles {
        dictionary: Arc::new(builder.finish()),
        resources: vec![ResourceProfiles { resource, scopes }],
    }
}

fn batches() -> [Profiles; 2] {
    [
        ticks("shop", &[("main;f;f;g", &[1, 2, 3]), ("main;f", &[4])]),
        ticks("db", &[("main;Query", &[2, 200])]),
    ]
}

#[test]
fn recursion_counts_once_and_ticks_become_time() {
    let tally = Tally::of(&batches(), &Selection::all(&default_type(&batches())), Frames::All);
    let functions = tally.functions();
    let f = functions.iter().position(|function| function.name == "f").unwrap();
    assert_eq!((functions[f].own.values[0], functions[f].total.values[0], functions[f].line), (10, 40, 1));
    assert_eq!(tally.amounts[0], Amount { value: 60, samples: 6, variance: 600.0 });
    let named = |it: &Call| (functions[it.caller].name, functions[it.callee].name, it.values[0]);
    assert_eq!(
        tally.calls(Some(f)).iter().map(named).collect::<Vec<_>>(),
        [("main", "f", 40), ("f", "g", 30)]
    );
    let lines: Vec<_> = tally.lines(Some(f)).iter().map(|it| (it.line, it.own[0], it.total[0])).collect();
    assert_eq!(lines, [(1, 0, 30), (2, 10, 10)]);
}

#[test]
fn filters_combine_and_an_extract_holds_what_they_select() {
    for (range, function, condition, samples) in [
        (2 * SECOND..4 * SECOND, "", "service!=", 3),
        (0..u64::MAX, "quer", "service!=", 2),
        (0..100 * SECOND, "", "service!=shop", 1),
        (0..u64::MAX, "g", "service=db", 0),
        (0..u64::MAX, "", "absent=", 6),
    ] {
        let conditions = vec![condition.parse().unwrap()];
        let selection = Selection { range, function: function.to_owned(), conditions, ..Selection::all(CPU) };
        assert_eq!(selection.amount(&batches()).samples, samples, "{selection:?}");
        assert_eq!(Selection::all(CPU).amount(&[selection.extract(&batches())]).samples, samples);
    }
    assert_eq!(Selection::all("cpu/microseconds").amount(&batches()), Amount::default());
}

#[test]
fn a_tree_keeps_its_heaviest_nodes_and_their_heaviest_lines() {
    let tally = Tally::of(&batches(), &Selection::all(CPU), Frames::All);
    let describe = |is_inverted, max_nodes| {
        let (tree, functions) = (Tree::new(&tally, is_inverted, max_nodes), tally.functions());
        let nodes = tree.nodes[1..]
            .iter()
            .map(|it| format!("{}:{} {}/{}", functions[it.function].name, it.line, it.own[0], it.total[0]));
        (nodes.collect::<Vec<_>>().join(", "), tree.is_pruned)
    };
    assert_eq!(
        describe(false, 9),
        ("main:1 0/60, f:1 10/40, f:1 0/30, g:1 30/30, Query:1 20/20".to_owned(), false)
    );
    assert_eq!(describe(true, 3), ("g:1 0/30, f:1 0/30".to_owned(), true));
}

#[test]
fn a_timeline_has_every_sample() {
    let timeline = Timeline::new(&batches(), &Selection::all(CPU)).unwrap();
    assert_eq!((timeline.start, timeline.step), (0, 2 * SECOND));
    let [(shop, first), (_, second)] = &timeline.series[..] else { panic!() };
    assert_eq!((shop.as_deref(), &first[..3], second[100]), (Some("shop"), &[10, 20, 10][..], 10));
}

/// A reading of `inuse_space` at a second.
fn reading(service: &str, second: u64, stacks: &[(&str, i64)]) -> Profiles {
    let mut batch = ticks(service, &stacks.iter().map(|(names, _)| (*names, &[][..])).collect::<Vec<_>>());
    batch.edit_profiles(|_, _, profile, builder| {
        let rows = profile.samples.iter().zip(stacks);
        let samples =
            rows.map(|(sample, (_, value))| Sample { values: std::slice::from_ref(value), ..sample });
        profile.samples = Arc::new(samples.collect());
        (profile.sample_type, profile.time_unix_nano) =
            (builder.value_type("inuse_space", "bytes"), second * SECOND);
    });
    batch
}

#[test]
fn a_level_is_averaged_over_time_and_added_across_sources() {
    let mut batches: Vec<_> = (1..=4).map(|second| reading("shop", second, &[("main;cache", 64)])).collect();
    batches.push(reading("shop", 5, &[("main;cache", 64), ("main;burst", 50)]));
    batches.extend([reading("db", 2, &[("main;pool", 1)]), reading("db", 900, &[("main;pool", 3)])]);
    let all = Selection::all("inuse_space/bytes");
    assert_eq!(Tally::of(&batches, &all, Frames::All).amounts[0].value, 64 + 10 + 2);
    assert_eq!(Breakdown::new(&batches, &all, SERVICE).0, [("shop".into(), 74), ("db".into(), 2)]);
    assert_eq!(Selection { range: 4 * SECOND..6 * SECOND, ..all.clone() }.amount(&batches).value, 64 + 25);
    let burst = Selection { function: "burst".into(), ..all.clone() };
    assert_eq!((burst.amount(&batches).value, all.amount(&[burst.extract(&batches)]).value), (10, 10));
    assert_eq!(all.amount(&[all.extract(&batches)]).value, 76);
    let timeline = Timeline::new(&batches, &all).unwrap();
    assert_eq!((timeline.step, timeline.series[0].1[0]), (10 * SECOND, 74));
}

#[test]
fn rounding_loses_no_part_of_a_mean() {
    let batches =
        ["a", "b", "c", "d"].map(|name| reading("shop", u64::from(name.as_bytes()[0]), &[(name, 1)]));
    assert_eq!(Selection::all("inuse_space/bytes").amount(&batches).value, 1);
}

#[test]
fn a_wait_lies_before_its_time() {
    let mut batch = ticks("shop", &[("main;sleep", &[100])]);
    batch.edit_profiles(|_, _, profile, builder| {
        let samples =
            profile.samples.iter().map(|sample| Sample { values: &[100 * SECOND as i64], ..sample });
        (profile.samples, profile.sample_type) =
            (Arc::new(samples.collect()), builder.value_type("off_cpu", "nanoseconds"));
    });
    let (batches, all) = ([batch], Selection::all(WAITS));
    assert_eq!(Timeline::new(&batches, &all).unwrap().series[0].1[..100], [SECOND as i64; 100]);
    let part = Selection { range: 10 * SECOND..13 * SECOND, ..all.clone() };
    assert_eq!(
        [part.amount(&batches).value, all.amount(&[part.extract(&batches)]).value],
        [3 * SECOND as i64; 2]
    );
    let both = Selection::all(RAN_AND_WAITED).export(&[batches[0].clone(), ticks("shop", &[("main", &[1])])]);
    assert_eq!(Selection::all(RAN_AND_WAITED).amount(&[both]).value, 100 * SECOND as i64 + 10);
}

/// By cause, with whether each is noise. Stacks have numbers of ticks, and each function a script in `directory`.
fn changes(sides: [(&str, &[(&str, usize)]); 2]) -> Vec<(String, i64, bool)> {
    let [subject, base] = sides.map(|(directory, stacks)| {
        let seconds: Vec<_> = stacks.iter().map(|(_, ticks)| vec![1; *ticks]).collect();
        let mut batch = ticks(
            "shop",
            &stacks.iter().zip(&seconds).map(|(it, seconds)| (it.0, &**seconds)).collect::<Vec<_>>(),
        );
        let mut builder = DictionaryBuilder::from((*batch.dictionary).clone());
        let script = builder.string(&format!("{directory}/app.py"));
        let mut dictionary = builder.finish();
        dictionary.functions.iter_mut().skip(1).for_each(|function| function.filename = script);
        batch.dictionary = Arc::new(dictionary);
        [batch]
    });
    let all = Selection::all(TICKS);
    let tally = Tally::comparing([(&subject, &all), (&base, &all)], Frames::Language);
    let functions = tally.functions();
    let mut changes: Vec<_> = functions
        .iter()
        .map(|it| (it.name, Yardstick::new(1.0, tally.sum(), functions.len()).change(it)))
        .collect();
    changes.sort_by(|a, b| a.1.rank(&b.1, Order::Cause));
    changes
        .into_iter()
        .map(|(name, it)| (name.to_owned(), it.cause.value as i64, it.cause.is_noise))
        .collect()
}

#[test]
fn a_new_function_answers_for_what_it_calls_in_whichever_directory_it_is() {
    let after = [("main;hot", 10_200), ("main;dumps", 50), ("main;new;helper;dumps", 400)];
    let found = changes([("/v2", &after), ("/v1", &[("main;hot", 10_000), ("main;dumps", 50)])]);
    let expected = [
        ("new", 400, false),
        ("helper", 400, false),
        ("dumps", 400, false),
        ("hot", 200, true),
        ("main", 0, true),
    ];
    assert_eq!(found[0], ("new".to_owned(), 400, false));
    assert!(
        found.len() == 5
            && expected.iter().all(|(name, value, is_noise)| found.contains(&(
                name.to_string(),
                *value,
                *is_noise
            ))),
        "{found:?}"
    );
}

#[test]
fn a_function_is_the_same_in_a_format_that_has_no_kinds_of_frame() {
    let [stated, bare] = [true, false].map(|has_kind| {
        let (mut batch, mut builder) = (ticks("shop", &[("root", &[1])]), DictionaryBuilder::default());
        let (name, filename) = (builder.string("root"), builder.string("<template>"));
        let function = builder.function(Function { name, filename, ..Function::default() });
        let kind = [builder.attribute(profcol_model::keys::FRAME_TYPE, "cpython")];
        let (lines, attributes) = (&[Line { function, ..Line::default() }], &kind[..has_kind.into()]);
        let location = builder.location(Location { lines, attributes, ..Location::default() });
        let samples = [Sample { stack: builder.stack(&[location]), values: &[1], ..Sample::default() }];
        batch.resources[0].scopes[0].profiles[0] = Profile {
            sample_type: builder.value_type("samples", "count"),
            samples: Arc::new(samples.into_iter().collect()),
            ..Profile::default()
        };
        batch.dictionary = Arc::new(builder.finish());
        [batch]
    });
    let all = Selection::all(TICKS);
    for [subject, base] in [[&stated, &bare], [&bare, &stated]] {
        let tally = Tally::comparing([(subject, &all), (base, &all)], Frames::All);
        assert_eq!(tally.functions().iter().map(|it| it.own.values).collect::<Vec<_>>(), [[1, 1]]);
    }
}
