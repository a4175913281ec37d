use profcol_model::{DictionaryBuilder, Profile, Profiles, ResourceProfiles, Sample, Samples, ScopeProfiles};

use crate::groups::{Entry, Group};

/// One resource, with a sample for each of two threads.
fn batch() -> Profiles {
    let (mut dictionary, mut samples) = (DictionaryBuilder::default(), Samples::default());
    for name in ["main", "gc-7"] {
        samples.push(Sample {
            attributes: &[dictionary.attribute("thread", name)],
            values: &[1],
            ..Sample::default()
        });
    }
    let profile = Profile {
        sample_type: dictionary.value_type("cpu", "ns"),
        period: 10,
        samples: samples.into(),
        ..Profile::default()
    };
    let mut owner = ResourceProfiles {
        scopes: vec![ScopeProfiles { profiles: vec![profile], ..Default::default() }],
        ..Default::default()
    };
    owner.resource.attributes.set("name", "shop-a");
    owner.resource.attributes.set("pid", 7);
    Profiles { dictionary: dictionary.finish().into(), resources: vec![owner] }
}

fn edited(statement: &str) -> Profiles {
    let mut batch = batch();
    Group::editing(&Entry::Text(statement.into())).unwrap().apply(&mut batch).unwrap();
    batch
}

#[test]
fn conditions_drop_what_they_select() {
    for (condition, left) in [
        (r#"resource.attributes["pid"] == 7.0"#, 0),
        (r#"resource.attributes["pid"] == "7""#, 2),
        (r#"resource.attributes["pid"] != "7""#, 0),
        (r#"resource.attributes["pid"] < "8""#, 2),
        (r#"resource.attributes["none"] == nil"#, 0),
        (r#"IsMatch(resource.attributes["none"], ".*")"#, 2),
        ("true or true and false", 0),
        ("(true or true) and false", 2),
        ("not false and false", 2),
        (r#"profile.period >= 10 and profile.sample_type.type == "cpu""#, 0),
        (r#"IsMatch(profilesample.attributes["thread"], "^gc-\\d") and instrumentation_scope.name == """#, 1),
    ] {
        let mut batch = batch();
        Group::dropping(&Entry::Text(condition.into())).unwrap().apply(&mut batch).unwrap();
        assert_eq!(batch.sample_count(), left, "{condition}");
        assert_eq!(batch.dictionary.attributes.len(), 1 + left, "{condition}");
    }
}

#[test]
fn editors() {
    for (statement, expected) in [
        (r#"set(resource.attributes["pid"], -1) where resource.attributes["pid"] > 6"#, "name=shop-a pid=-1"),
        (r#"set(resource.attributes["pid"], resource.attributes["none"])"#, "name=shop-a pid=7"),
        (r#"set(value = profile.sample_type.unit, target = resource.attributes["name"])"#, "name=ns pid=7"),
        (r#"delete_key(resource.attributes, "name")"#, "pid=7"),
        (r#"delete_matching_keys(resource.attributes, "^p")"#, "name=shop-a"),
        (r#"keep_keys(resource.attributes, ["pid", "other"])"#, "pid=7"),
        (r#"replace_pattern(resource.attributes["name"], "(\\w+)-(.)", "$2/$1")"#, "name=a/shop pid=7"),
    ] {
        let batch = edited(statement);
        let entries: Vec<_> = batch.resources[0]
            .resource
            .attributes
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        assert_eq!(entries.join(" "), expected, "{statement}");
    }
}

#[test]
fn what_is_deleted_leaves_the_dictionary() {
    let batch = edited(r#"delete_key(profilesample.attributes, "thread")"#);
    assert_eq!((batch.sample_count(), batch.dictionary.attributes.len()), (2, 1));
    assert!(batch.dictionary.strings.iter().all(|text| text != "thread"));
}

#[test]
fn what_lies_beyond_is_refused_by_name() {
    for (statement, word) in [
        (r#"merge_maps(resource.attributes, cache, "upsert")"#, "`merge_maps`"),
        (r#"set(resource.attributes["a"], Concat(["a"], ""))"#, "`Concat`"),
        (r#"set(cache["a"], 1)"#, "`cache`"),
        (r#"set(resource.attributes["a"], 1 + 2)"#, "arithmetic"),
        (r#"set(resource.attributes["a"]["b"], 1)"#, "index"),
        (r#"set(profile.period, 1)"#, "can write"),
        (r#"set(resource.attributes["a"], "\d")"#, r"`\d`"),
        (r#"set(resource.attributes["a"])"#, "target, value"),
        (&format!(r#"set(resource.attributes["a"], 1) where {}true"#, "(".repeat(100_000)), "nests"),
    ] {
        let error = Group::editing(&Entry::Text(statement.into())).err().unwrap().to_string();
        assert!(error.contains(word), "{error}");
    }
}
