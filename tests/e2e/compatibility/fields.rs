//! A message may gain fields. It may not lose one, or change its type.

use serde_json::{Value, json};

/// Programs branch on these, so their values must stay too.
const FIXED_VALUES: [&str; 6] = ["reply", "kind", "event", "reason", "outcome", "watched"];

#[track_caller]
pub fn assert_kept(released: &Value, present: &Value) {
    if let Err(difference) = compare(released, present) {
        panic!("{difference}\nreleased: {released}\n present: {present}");
    }
}

fn compare(released: &Value, present: &Value) -> Result<(), String> {
    match (released, present) {
        (Value::Object(released), Value::Object(present)) => released.iter().try_for_each(|(key, old)| {
            let new = present.get(key).ok_or(format!(".{key} is missing"))?;
            if FIXED_VALUES.contains(&key.as_str()) && old != new {
                return Err(format!(".{key} was {old} and is {new}"));
            }
            compare(old, new).map_err(|difference| format!(".{key}{difference}"))
        }),
        // Lists differ in length and order, so any one item can stand for a released item.
        (Value::Array(released), Value::Array(present)) => released.iter().try_for_each(|old| {
            let results = present.iter().map(|new| compare(old, new));
            results.reduce(Result::or).unwrap_or(Err(" is missing".into())).map_err(|it| format!("[]{it}"))
        }),
        (Value::Number(old), Value::Number(new)) if old.is_f64() == new.is_f64() => Ok(()),
        // A null does not show which type the field has when it is set.
        (Value::Null, _) | (Value::Bool(_), Value::Bool(_)) | (Value::String(_), Value::String(_)) => Ok(()),
        _ => Err(format!(" was {released} and is {present}")),
    }
}

#[test]
fn the_comparison_allows_only_additions() {
    let released = json!({"reply": "jobs", "jobs": [{"uid": 1, "mount": null}]});
    let with_job = |job| compare(&released, &json!({"reply": "jobs", "jobs": [job], "new": 1}));
    assert_eq!(with_job(json!({"uid": 2, "mount": "/a", "new": 1})), Ok(()));
    assert_eq!(with_job(json!({"uid": 2})), Err(".jobs[].mount is missing".into()));
    for uid in [json!("2"), json!(2.5), json!(null)] {
        assert_eq!(with_job(json!({"uid": uid, "mount": null})), Err(format!(".jobs[].uid was 1 and is {uid}")));
    }
    assert!(compare(&released, &json!({"reply": "jobs", "jobs": []})).is_err());
    assert!(compare(&released, &json!({"reply": "other", "jobs": released["jobs"]})).is_err());
}
