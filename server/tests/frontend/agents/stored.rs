//! Stored responses, on one server.

use baton_server::Keys;
use reqwest::Method;

use super::*;

#[tokio::test]
async fn a_stored_response_stands_for_its_conversation_but_not_for_its_instructions() {
    let rig = saying(BUSY).await;
    let body = json!({"tools": [{"type": "function", "name": "f"}], "store": true});
    let (mut items, mut previous) = (Vec::new(), Value::Null);
    for turn in 0..3 {
        let body = with(&body, "instructions", format!("Rule {turn}."));
        let question = json!({"role": "user", "content": format!("Question {turn}.")});
        let next = with(&with(&body, "input", json!([question])), "previous_response_id", previous["id"].clone());
        let response = match turn {
            1 => events(&rig, RESPONSES, &next).await.pop().unwrap()["response"].take(),
            _ => rig.whole(RESPONSES, &next).await,
        };
        let prompt = last_prompt(&rig).await;
        assert_eq!((prompt.matches("Rule").count(), prompt.matches("Question").count()), (1, turn + 1));
        assert_eq!(
            rig.whole("/v1/responses/input_tokens", &next).await["input_tokens"],
            response["usage"]["input_tokens"]
        );
        let id = response["id"].as_str().unwrap();
        assert_eq!(rig.get(&format!("{RESPONSES}/{id}")).await, (200, response.to_string()));
        assert_eq!(rig.get(&format!("/explain?id={id}")).await.0, 200);

        items.push(question);
        rig.whole(RESPONSES, &with(&body, "input", items.clone())).await;
        assert_eq!(last_prompt(&rig).await, prompt);
        items.extend(response["output"].as_array().unwrap().iter().cloned());
        previous = response;
    }
}

#[tokio::test]
async fn only_its_tenant_can_read_continue_or_delete_a_response() {
    let (own, other) = ("a-key-of-the-first-tenant", "a-key-of-the-second-tenant");
    let keys = Keys { tenants: Some(tenants(&[("a", own), ("b", other)])), ..Keys::default() };
    let rig = saying_with("Yes.", Options { keys, ..Options::default() }).await;
    let call = async |key, method, route: &str, body: Value| {
        let response =
            rig.client.request(method, rig.url.clone() + route).bearer_auth(key).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json::<Value>().await.unwrap())
    };
    let id = call(own, Method::POST, RESPONSES, hello()).await.1["id"].take();
    let route = format!("{RESPONSES}/{}", id.as_str().unwrap());
    for (key, statuses) in
        [("unknown", [401; 3]), (other, [400, 404, 404]), (own, [200, 200, 200]), (own, [400, 404, 404])]
    {
        let (status, reply) =
            call(key, Method::POST, RESPONSES, with(&hello(), "previous_response_id", id.clone())).await;
        assert_eq!(reply["error"]["code"] == "previous_response_not_found", status == 400);
        let (read, deleted) =
            (call(key, Method::GET, &route, json!({})).await, call(key, Method::DELETE, &route, json!({})).await);
        assert_eq!([status, read.0, deleted.0], statuses);
    }
}

#[tokio::test]
async fn a_response_says_so_if_it_was_not_stored() {
    for (stored_response_bytes, store) in [(1 << 20, false), (0, true)] {
        let limits = ClientLimits { stored_response_bytes, ..ClientLimits::default() };
        let rig = saying_with("Yes.", Options { limits, ..Options::default() }).await;
        let response = rig.whole(RESPONSES, &with(&hello(), "store", store)).await;
        assert_eq!(response["store"], false);
        assert_eq!(rig.get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap())).await.0, 404);
    }
}
