use super::Kind::*;
use super::message;

message!(pub(super) ANY_VALUE "AnyValue" {
    1 "stringValue" (Text)
    2 "boolValue" (Bool)
    3 "intValue" (Int64)
    4 "doubleValue" (Double)
    5 "arrayValue" (Nested(&ARRAY))
    6 "kvlistValue" (Nested(&KEY_VALUE_LIST))
    7 "bytesValue" (Bytes)
    8 "stringValueStrindex" (Int32)
});
message!(ARRAY "ArrayValue" { 1 "values" [Nested(&ANY_VALUE)] });
message!(KEY_VALUE_LIST "KeyValueList" { 1 "values" [Nested(&KEY_VALUE)] });
message!(pub(super) KEY_VALUE "KeyValue" { 1 "key" (Text) 2 "value" (Nested(&ANY_VALUE)) 3 "keyStrindex" (Int32) });
message!(pub(super) RESOURCE "Resource" {
    1 "attributes" [Nested(&KEY_VALUE)]
    2 "droppedAttributesCount" (Uint32)
    3 "entityRefs" [Nested(&ENTITY)]
});
message!(ENTITY "EntityRef" { 1 "schemaUrl" (Text) 2 "type" (Text) 3 "idKeys" [Text] 4 "descriptionKeys" [Text] });
message!(pub(super) SCOPE "InstrumentationScope" {
    1 "name" (Text)
    2 "version" (Text)
    3 "attributes" [Nested(&KEY_VALUE)]
    4 "droppedAttributesCount" (Uint32)
});

message!(pub STATUS "Status" { 1 "code" (Int32) 2 "message" (Text) });
message!(pub RESPONSE_OF_PROFILES "Response" { 1 "partialSuccess" (Nested(&REJECTED_PROFILES)) });
message!(pub RESPONSE_OF_TRACES "Response" { 1 "partialSuccess" (Nested(&REJECTED_SPANS)) });
message!(pub RESPONSE_OF_METRICS "Response" { 1 "partialSuccess" (Nested(&REJECTED_POINTS)) });
message!(pub RESPONSE_OF_LOGS "Response" { 1 "partialSuccess" (Nested(&REJECTED_RECORDS)) });
message!(REJECTED_PROFILES "PartialSuccess" { 1 "rejectedProfiles" (Int64) 2 "errorMessage" (Text) });
message!(REJECTED_SPANS "PartialSuccess" { 1 "rejectedSpans" (Int64) 2 "errorMessage" (Text) });
message!(REJECTED_POINTS "PartialSuccess" { 1 "rejectedDataPoints" (Int64) 2 "errorMessage" (Text) });
message!(REJECTED_RECORDS "PartialSuccess" { 1 "rejectedLogRecords" (Int64) 2 "errorMessage" (Text) });
