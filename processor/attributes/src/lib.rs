//! The `resource` and `attributes` processors: a list of actions, on resources or on samples.

mod action;
mod matcher;

use std::sync::Arc;

use profcol_pipeline::{Consumer, Context, Data, Factory, Invalid, Next, ProcessorFactory, Signal};
use serde::{Deserialize, Serialize};

use crate::action::{ActionKeys, Actions, Reach};
use crate::matcher::{Matcher, MatcherKeys};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResourceConfig {
    attributes: Vec<ActionKeys>,
}

pub struct ResourceFactory;

impl Factory for ResourceFactory {
    type Config = ResourceConfig;
    const NAME: &str = "resource";
}

impl ProcessorFactory for ResourceFactory {
    fn create(
        &self,
        config: &ResourceConfig,
        _: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        let actions = Actions::new(&config.attributes, "attributes")?;
        Ok(next.after(move |batch| {
            batch.data.edit_resources(|attributes| actions.apply(attributes, &batch.client, Reach::All));
            Ok(())
        }))
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AttributesConfig {
    actions: Vec<ActionKeys>,
    include: Option<MatcherKeys>,
    exclude: Option<MatcherKeys>,
}

pub struct AttributesFactory;

impl Factory for AttributesFactory {
    type Config = AttributesConfig;
    const NAME: &str = "attributes";
    const SIGNALS: &[Signal] = &[Signal::Profiles];
}

impl ProcessorFactory for AttributesFactory {
    fn create(
        &self,
        config: &AttributesConfig,
        _: &mut Context<'_>,
        next: Next,
    ) -> Result<Arc<dyn Consumer>, Invalid> {
        let actions = Actions::new(&config.actions, "actions")?;
        let matcher = |keys: &Option<MatcherKeys>, section| {
            keys.as_ref().map(Matcher::new).transpose().map_err(|e| e.under(section))
        };
        let (include, exclude) = (matcher(&config.include, "include")?, matcher(&config.exclude, "exclude")?);
        Ok(next.after(move |batch| {
            let Data::Profiles(profiles) = &mut batch.data else { return Ok(()) };
            Arc::make_mut(profiles).edit_profiles(|resource, scope, profile, dictionary| {
                let apply = |attributes: &mut _, reach| {
                    let matches =
                        |matcher: &Matcher| matcher.matches(&resource.attributes, scope, attributes);
                    if include.as_ref().is_none_or(matches) && !exclude.as_ref().is_some_and(matches) {
                        actions.apply(attributes, &batch.client, reach);
                    }
                    true
                };
                dictionary.edit_sample_attributes(profile, |attributes| apply(attributes, Reach::All));
                let mut own = dictionary.dictionary().inline(&profile.attributes);
                apply(&mut own, Reach::ExistingKeys);
                profile.attributes = dictionary.list(own, &profile.attributes);
            });
            Ok(())
        }))
    }
}
