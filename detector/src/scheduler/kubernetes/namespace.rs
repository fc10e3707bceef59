//! Reads the objects of one namespace from the API server. Nothing is taken from a cache.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::api::Api;

const PAGE: u32 = 250;
const MAX_LISTED: usize = 16_384;

pub trait Object:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned
{
}

impl<T: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned> Object for T {}

#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    pub api: &'a Api,
    pub name: &'a str,
}

/// A list, a part at a time, in the order of the objects' names.
pub struct Pages<'a> {
    namespace: Namespace<'a>,
    /// `None` after the last.
    next: Option<ListParams>,
    listed: usize,
}

impl<'a> Namespace<'a> {
    /// `None` if it is gone, or if another has taken over its name.
    pub async fn get<T: Object>(self, name: &str, uid: &str) -> Result<Option<T>> {
        let get = |client| async { kube::Api::<T>::namespaced(client, self.name).get(name).await };
        Ok(self.api.call_for(self.name, get).await?.filter(|found| found.uid().as_deref() == Some(uid)))
    }

    pub async fn custom(self, resource: &ApiResource, name: &str) -> Result<DynamicObject> {
        let get = |client| async { kube::Api::namespaced_with(client, self.name, resource).get(name).await };
        self.api.call_for(self.name, get).await?.with_context(|| format!("its {} is not found", resource.kind))
    }

    /// A limit in `search` holds for the first page.
    pub fn list(self, search: ListParams) -> Pages<'a> {
        Pages { namespace: self, next: Some(ListParams { limit: search.limit.or(Some(PAGE)), ..search }), listed: 0 }
    }
}

impl Pages<'_> {
    pub async fn next<T: Object>(&mut self) -> Result<Option<Vec<T>>> {
        let (Namespace { api, name }, Some(search)) = (self.namespace, self.next.take()) else { return Ok(None) };
        let list = |client| async { kube::Api::<T>::namespaced(client, name).list(&search).await };
        let page = api.call_for(name, list).await?.context("its namespace is gone")?;
        self.listed += page.items.len();
        ensure!(self.listed <= MAX_LISTED, "over {MAX_LISTED} {} would be listed, which is the limit", T::plural(&()));
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        self.next = token.map(|token| search.limit(PAGE).continue_token(&token));
        Ok(Some(page.items))
    }
}
