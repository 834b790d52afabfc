//! Who may use which route.

use baton_server::{ApiKey, Keys, Options};

use crate::rig::*;

#[tokio::test]
async fn no_tenant_may_operate_and_an_admin_key_takes_flushing_from_them() {
    const TENANT: &str = "a-key-of-some-tenant";
    const ADMIN: &str = "the-key-of-the-operator";
    let routes = [("GET", "/status"), ("POST", "/flush_cache"), ("POST", "/drain"), ("GET", "/v1/models")];
    for (has_tenants, has_admin, key, allowed) in [
        (false, false, "", [true, true, true, true]),
        (false, true, "", [true, false, false, true]),
        (true, false, TENANT, [true, true, false, true]),
        (true, true, TENANT, [true, false, false, true]),
        (true, true, ADMIN, [true, true, true, false]),
        (true, true, "", [false; 4]),
    ] {
        let admin = has_admin.then(|| ApiKey::new(ADMIN).unwrap());
        let options = Options {
            keys: Keys { admin, tenants: has_tenants.then(|| tenants(&[("a", TENANT)])), api: None },
            ..Options::default()
        };
        let rig = Rig::start(card(), Box::new(|_| Ok(Vec::new())), options).await;
        for ((method, route), allowed) in routes.into_iter().zip(allowed) {
            let request = rig.client.request(method.parse().unwrap(), rig.url.clone() + route).bearer_auth(key);
            assert_eq!(request.send().await.unwrap().status() != 401, allowed, "{route} with {key:?}");
        }
    }
}
