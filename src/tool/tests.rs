#![allow(dead_code, reason = "the types are only deserialised")]

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::schema::{ResultSchema, Schema, of_type};

#[derive(Deserialize, JsonSchema)]
struct Payment {
    #[serde(alias = "amount")]
    #[schemars(range(max = 100))]
    cents: u32,
    #[serde(alias = "memo")]
    note: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Method {
    Cash,
    Card {
        #[serde(alias = "digits")]
        last4: String,
    },
    Split(Payment),
}

#[derive(Deserialize, JsonSchema)]
enum Step {
    Stop,
    Wait {},
    #[serde(alias = "pay")]
    Pay(Payment),
}

#[derive(Deserialize, JsonSchema)]
#[serde(tag = "t", content = "c")]
enum Adjacent {
    Pay(Payment),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Who {
    Id {
        id: u32,
    },
    Name {
        id: String,
        #[serde(alias = "surname")]
        last: String,
    },
}

#[derive(Deserialize, JsonSchema)]
struct Flat {
    #[serde(flatten)]
    payment: Payment,
    #[serde(flatten)]
    method: Method,
}

#[derive(Deserialize, JsonSchema)]
struct Open {
    id: u32,
    #[serde(flatten)]
    rest: HashMap<String, Payment>,
}

#[derive(Deserialize, JsonSchema)]
struct Loose {
    id: u32,
    #[serde(flatten)]
    rest: Value,
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object"})
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct All {
    #[serde(alias = "payments")]
    list: Vec<Payment>,
    pair: Option<(u8, Payment)>,
    by_name: HashMap<String, Payment>,
    by_number: BTreeMap<u8, Payment>,
    method: Option<Method>,
    steps: Vec<Step>,
    adjacent: Option<Adjacent>,
    who: Option<Who>,
    flat: Option<Flat>,
    open: Option<Open>,
    loose: Option<Loose>,
    any: Value,
    #[schemars(schema_with = "any_object")]
    object: Value,
    #[serde(rename = "a/b")]
    more: Vec<All>,
    #[serde(skip)]
    is_admin: bool,
}

fn check<A: DeserializeOwned + JsonSchema>(arguments: &Value) -> Result<(), String> {
    Schema::derived::<A>(of_type::<A>()).unwrap().check(arguments)
}

#[test]
fn aliases_flattened_fields_variants_and_maps_are_known() {
    let schema = Schema::derived::<All>(of_type::<All>()).unwrap();
    for arguments in [
        json!({"payments": [{"amount": 1, "memo": {"x": 1}}, {"cents": 2}, {"amount": 3}]}),
        json!({"list": vec![json!({"amount": 1}); 2_000]}),
        json!({"pair": [1, {"amount": 1}], "by_name": {"x": {"cents": 1}}, "by_number": {"7": {"cents": 1}}}),
        json!({"method": {"kind": "card", "digits": "1234"}}),
        json!({"method": {"kind": "split", "amount": 1}}),
        json!({"steps": ["Stop", {"Wait": {}}, {"Pay": {"amount": 1}}, {"pay": {"cents": 1}}]}),
        json!({"adjacent": {"t": "Pay", "c": {"amount": 1}}}),
        json!({"who": {"id": "ada", "last": "L"}}),
        json!({"who": {"id": "ada", "surname": "L"}}),
        json!({"flat": {"amount": 1, "kind": "card", "last4": "1234"}}),
        json!({"open": {"id": 1, "x": {"cents": 1}}, "loose": {"id": 1, "x": {"y": 1}}}),
        json!({"any": {"x": [{"y": 1}]}, "object": {"x": 1}}),
        json!({"a/b": [{"a/b": [{"payments": []}]}]}),
    ] {
        assert_eq!(schema.check(&arguments), Ok(()), "{arguments}");
    }
    assert_eq!(check::<Value>(&json!({"x": 1})), Ok(()));
    assert_eq!(check::<HashMap<String, u8>>(&json!({"x": 1})), Ok(()));
    assert_eq!(check::<Step>(&json!({"Stop": null})), Ok(()));
    assert!(check::<Payment>(&json!({"amount": 101})).unwrap_err().contains("maximum"));
}

#[test]
fn a_field_that_the_type_would_ignore_is_named() {
    let schema = Schema::derived::<All>(of_type::<All>()).unwrap();
    let dry = json!({"cents": 1, "dry_run": true});
    for (arguments, place) in [
        (json!({"dry_run": null}), "/dry_run"),
        (json!({"is_admin": true}), "/is_admin"),
        (json!({"payments": [{"amount": 1}, dry]}), "/list/1/dry_run"),
        (json!({"pair": [1, dry]}), "/pair/1/dry_run"),
        (json!({"by_name": {"x": dry}}), "/by_name/x/dry_run"),
        (json!({"by_number": {"7": dry}}), "/by_number/7/dry_run"),
        (json!({"method": {"kind": "cash", "last4": "1234"}}), "/method/last4"),
        (json!({"method": {"kind": "card", "digits": "1", "cents": 1}}), "/method/cents"),
        (json!({"steps": [{"Pay": dry}]}), "/steps/0/Pay/dry_run"),
        (json!({"steps": [{"Wait": {"seconds": 1}}]}), "/steps/0/Wait/seconds"),
        (json!({"adjacent": {"t": "Pay", "c": {"cents": 1}, "x": 1}}), "/adjacent/x"),
        (json!({"who": {"id": 1, "last": "L"}}), "/who/last"),
        (json!({"flat": {"cents": 1, "kind": "cash", "dry_run": true}}), "/flat/dry_run"),
        (json!({"open": {"id": 1, "x": dry}}), "/open/x/dry_run"),
        (json!({"a/b": [{"a/b": [{"x": 1}]}]}), "/a~1b/0/a~1b/0/x"),
    ] {
        let problem = schema.check(&arguments).expect_err(place);
        assert!(problem.starts_with(&format!("{place}: no such field")), "{place}: {problem}");
    }
    let problem = check::<Payment>(&dry).unwrap_err();
    assert_eq!(problem, "/dry_run: no such field (the fields are cents, note)");
    assert!(check::<Method>(&json!({"kind": "cash", "last4": "1"})).is_err());
    assert_eq!(Schema::new::<Payment>(of_type::<Payment>()).unwrap().check(&dry), Ok(()));
}

#[test]
fn the_fields_are_those_of_the_variant_that_serde_takes() {
    #[derive(Deserialize, JsonSchema)]
    struct Endpoint {
        host: String,
        port: u16,
    }
    #[derive(Deserialize, JsonSchema)]
    struct Address {
        host: std::net::IpAddr,
    }
    #[derive(Deserialize, JsonSchema)]
    #[serde(untagged)]
    enum Target {
        Ip { host: std::net::IpAddr },
        Named { host: String, tls: Option<bool>, fee: Option<Payment> },
        ViaIp { via: Address },
        ViaName { via: Endpoint },
    }
    let live = ResultSchema::of::<Vec<Target>>().unwrap();
    let stored: ResultSchema = serde_json::from_value(json!(live)).unwrap();
    let problem =
        |result: &ResultSchema, target: &Value| result.read(&json!({"value": [target]})).err();
    for (target, made_up) in [
        (json!({"host": "db", "tls": true}), None),
        (json!({"host": "db", "fee": {"cents": 1}}), None),
        (json!({"via": {"host": "db", "port": 5}}), None),
        (json!({"host": "db", "tls": true, "x": 1}), Some("/x")),
        (json!({"host": "db", "fee": {"cents": 1, "x": 1}}), Some("/fee/x")),
    ] {
        for result in [&live, &stored] {
            let place = problem(result, &target).map(|it| it.split(':').next().unwrap().to_owned());
            assert_eq!(place, made_up.map(|place| format!("/value/0{place}")), "{target}");
        }
    }
    for ignored in [json!({"host": "::1", "tls": true}), json!({"via": {"host": "::1", "port": 5}})]
    {
        assert!(problem(&live, &ignored).is_some(), "{ignored}");
    }
}

#[test]
fn a_typed_result_has_no_made_up_field_even_once_it_is_stored() {
    let result = ResultSchema::of::<Vec<Payment>>().unwrap();
    let stored: ResultSchema = serde_json::from_value(json!(result)).unwrap();
    for result in [result, stored] {
        assert_eq!(result.read(&json!({"value": [{"cents": 1}]})), Ok(json!([{"cents": 1}])));
        for value in [json!([{"cents": 1, "x": 1}]), json!(r#"[{"cents": 1, "x": 1}]"#)] {
            assert!(result.read(&json!({"value": value})).is_err());
        }
    }
}

#[test]
fn a_schema_that_a_provider_refuses_is_shown_in_a_form_that_means_the_same() {
    let (text, array) = (json!({"type": "string"}), json!({"type": "array", "items": {}}));
    let samples = json!([0, 1, 5, "a", "b", null, [], ["a"], [1], ["a", 1], ["a", "b"], {}, {"x": 1}, {"x": "a"}]);
    for (given, shown) in [
        (json!({"type": "array"}), array.clone()),
        (json!({"type": ["array", "null"]}), json!({"type": ["array", "null"], "items": {}})),
        (
            json!({"anyOf": [{"type": "array", "items": true}, text]}),
            json!({"anyOf": [array, text]}),
        ),
        (
            json!({"additionalProperties": {"type": "array"}}),
            json!({"additionalProperties": array}),
        ),
        (
            json!({"type": "array", "prefixItems": [text]}),
            json!({"type": "array", "prefixItems": [text], "items": {}}),
        ),
        (
            json!({"type": "array", "items": [text], "additionalItems": {"$ref": "#/properties/a/items/0"}}),
            json!({"type": "array", "prefixItems": [text], "items": {"$ref": "#/properties/a/prefixItems/0"}}),
        ),
        (
            json!({"minimum": 0, "exclusiveMinimum": true, "maximum": 1, "exclusiveMaximum": false}),
            json!({"exclusiveMinimum": 0, "maximum": 1}),
        ),
        (json!({"const": "a", "$id": "#/properties/a"}), json!({"type": "string", "enum": ["a"]})),
        (
            json!({"type": "object", "properties": null, "required": null}),
            json!({"type": "object"}),
        ),
        (
            json!({"properties": {"x": {"type": "string", "required": true}}}),
            json!({"properties": {"x": text}, "required": ["x"]}),
        ),
        (
            json!({"type": "object", "required": ["x", "x"], "additionalProperties": text}),
            json!({"type": "object", "required": ["x"], "properties": {"x": text}, "additionalProperties": text}),
        ),
        (json!({"default": {"type": "array"}}), json!({"default": {"type": "array"}})),
    ] {
        let around = |field: &Value| json!({"type": "object", "properties": {"a": field}});
        let mut declared = around(&given);
        declared["$schema"] = "http://json-schema.org/draft-07/schema#".into();
        // That draft has no `prefixItems`.
        let declared = Some(declared).filter(|_| given.get("prefixItems").is_none());
        for given in declared.into_iter().chain([around(&given)]) {
            let schema = Schema::new::<Value>(given.clone()).unwrap();
            assert_eq!(schema.shown.json, around(&shown));
            let modern = jsonschema::draft202012::new(&schema.shown.json).unwrap();
            for sample in samples.as_array().unwrap().iter().map(|sample| json!({"a": sample})) {
                assert_eq!(
                    modern.is_valid(&sample),
                    schema.check(&sample).is_ok(),
                    "{given} {sample}"
                );
            }
        }
    }
}

#[test]
fn a_root_is_shown_as_a_plain_object_and_checked_as_it_is() {
    let own = json!({"properties": {"list": {"type": "array"}}, "required": ["list"]});
    let given = json!({
        "type": ["object", "null"],
        "$ref": "#/$defs/own",
        "$defs": {"own": own},
        "not": {"required": ["force"]},
    });
    let schema = Schema::new::<Value>(given).unwrap();
    let own = json!({"properties": {"list": {"type": "array", "items": {}}}, "required": ["list"]});
    let mut shown = own.clone();
    (shown["type"], shown["$defs"]) = (json!("object"), json!({"own": own}));
    assert_eq!(schema.shown.json, shown);
    assert!(schema.check(&json!({"list": []})).is_ok());
    assert!(schema.check(&json!({"list": [], "force": true})).is_err());
}
