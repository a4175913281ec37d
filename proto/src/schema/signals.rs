use super::Kind::*;
use super::common::{ANY_VALUE, KEY_VALUE, RESOURCE, SCOPE};
use super::message;

message!(pub PROFILES "ExportProfilesServiceRequest" {
    1 "resourceProfiles" [Nested(&RESOURCE_PROFILES)]
    2 "dictionary" (Nested(&DICTIONARY))
});
message!(RESOURCE_PROFILES "ResourceProfiles" {
    1 "resource" (Nested(&RESOURCE))
    2 "scopeProfiles" [Nested(&SCOPE_PROFILES)]
    3 "schemaUrl" (Text)
});
message!(SCOPE_PROFILES "ScopeProfiles" {
    1 "scope" (Nested(&SCOPE))
    2 "profiles" [Nested(&PROFILE)]
    3 "schemaUrl" (Text)
});
// A second key with one number is its name in 1.8.
message!(PROFILE "Profile" {
    1 "sampleType" (Nested(&VALUE_TYPE))
    2 "samples" [Nested(&SAMPLE)]
    2 "sample" [Nested(&SAMPLE)]
    3 "timeUnixNano" (Fixed64)
    4 "durationNano" (Uint64)
    5 "periodType" (Nested(&VALUE_TYPE))
    6 "period" (Int64)
    7 "profileId" (Id(16))
    8 "droppedAttributesCount" (Uint32)
    9 "originalPayloadFormat" (Text)
    10 "originalPayload" (Bytes)
    11 "attributeIndices" [Int32]
    0 "locationIndices" (Outdated)
    0 "stringTable" (Outdated)
    0 "timeNanos" (Outdated)
});
message!(VALUE_TYPE "ValueType" {
    1 "typeStrindex" (Int32)
    2 "unitStrindex" (Int32)
});
message!(SAMPLE "Sample" {
    1 "stackIndex" (Int32)
    2 "attributeIndices" [Int32]
    3 "linkIndex" (Int32)
    4 "values" [Int64]
    5 "timestampsUnixNano" [Fixed64]
    0 "locationsLength" (Outdated)
});
message!(DICTIONARY "ProfilesDictionary" {
    1 "mappingTable" [Nested(&MAPPING)]
    2 "locationTable" [Nested(&LOCATION)]
    3 "functionTable" [Nested(&FUNCTION)]
    4 "linkTable" [Nested(&LINK)]
    5 "stringTable" [Text]
    6 "attributeTable" [Nested(&ATTRIBUTE)]
    7 "stackTable" [Nested(&STACK)]
});
message!(MAPPING "Mapping" {
    1 "memoryStart" (Uint64)
    2 "memoryLimit" (Uint64)
    3 "fileOffset" (Uint64)
    4 "filenameStrindex" (Int32)
    5 "attributeIndices" [Int32]
});
message!(LOCATION "Location" {
    1 "mappingIndex" (Int32)
    2 "address" (Uint64)
    3 "lines" [Nested(&LINE)]
    3 "line" [Nested(&LINE)]
    4 "attributeIndices" [Int32]
});
message!(LINE "Line" {
    1 "functionIndex" (Int32)
    2 "line" (Int64)
    3 "column" (Int64)
});
message!(FUNCTION "Function" {
    1 "nameStrindex" (Int32)
    2 "systemNameStrindex" (Int32)
    3 "filenameStrindex" (Int32)
    4 "startLine" (Int64)
});
message!(LINK "Link" {
    1 "traceId" (Id(16))
    2 "spanId" (Id(8))
});
message!(ATTRIBUTE "KeyValueAndUnit" {
    1 "keyStrindex" (Int32)
    2 "value" (Nested(&ANY_VALUE))
    3 "unitStrindex" (Int32)
});
message!(STACK "Stack" {
    1 "locationIndices" [Int32]
});

const SPAN_KINDS: &[&str] = &["UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"];
const STATUS_CODES: &[&str] = &["UNSET", "OK", "ERROR"];
message!(pub TRACES "ExportTraceServiceRequest" {
    1 "resourceSpans" [Nested(&RESOURCE_TRACES)]
});
message!(RESOURCE_TRACES "ResourceSpans" {
    1 "resource" (Nested(&RESOURCE))
    2 "scopeSpans" [Nested(&SCOPE_TRACES)]
    3 "schemaUrl" (Text)
});
message!(SCOPE_TRACES "ScopeSpans" {
    1 "scope" (Nested(&SCOPE))
    2 "spans" [Nested(&SPAN)]
    3 "schemaUrl" (Text)
});
message!(SPAN "Span" {
    1 "traceId" (Id(16))
    2 "spanId" (Id(8))
    3 "traceState" (Text)
    4 "parentSpanId" (Id(8))
    5 "name" (Text)
    6 "kind" (Enum(SPAN_KINDS))
    7 "startTimeUnixNano" (Fixed64)
    8 "endTimeUnixNano" (Fixed64)
    9 "attributes" [Nested(&KEY_VALUE)]
    10 "droppedAttributesCount" (Uint32)
    11 "events" [Nested(&EVENT)]
    12 "droppedEventsCount" (Uint32)
    13 "links" [Nested(&SPAN_LINK)]
    14 "droppedLinksCount" (Uint32)
    15 "status" (Nested(&SPAN_STATUS))
    16 "flags" (Fixed32)
});
message!(EVENT "Event" {
    1 "timeUnixNano" (Fixed64)
    2 "name" (Text)
    3 "attributes" [Nested(&KEY_VALUE)]
    4 "droppedAttributesCount" (Uint32)
});
message!(SPAN_LINK "Link" {
    1 "traceId" (Id(16))
    2 "spanId" (Id(8))
    3 "traceState" (Text)
    4 "attributes" [Nested(&KEY_VALUE)]
    5 "droppedAttributesCount" (Uint32)
    6 "flags" (Fixed32)
});
message!(SPAN_STATUS "Status" {
    2 "message" (Text)
    3 "code" (Enum(STATUS_CODES))
});

const SEVERITIES: &[&str] = &[
    "UNSPECIFIED",
    "TRACE",
    "TRACE2",
    "TRACE3",
    "TRACE4",
    "DEBUG",
    "DEBUG2",
    "DEBUG3",
    "DEBUG4",
    "INFO",
    "INFO2",
    "INFO3",
    "INFO4",
    "WARN",
    "WARN2",
    "WARN3",
    "WARN4",
    "ERROR",
    "ERROR2",
    "ERROR3",
    "ERROR4",
    "FATAL",
    "FATAL2",
    "FATAL3",
    "FATAL4",
];
message!(pub LOGS "ExportLogsServiceRequest" {
    1 "resourceLogs" [Nested(&RESOURCE_LOGS)]
});
message!(RESOURCE_LOGS "ResourceLogs" {
    1 "resource" (Nested(&RESOURCE))
    2 "scopeLogs" [Nested(&SCOPE_LOGS)]
    3 "schemaUrl" (Text)
});
message!(SCOPE_LOGS "ScopeLogs" {
    1 "scope" (Nested(&SCOPE))
    2 "logRecords" [Nested(&LOG_RECORD)]
    3 "schemaUrl" (Text)
});
message!(LOG_RECORD "LogRecord" {
    1 "timeUnixNano" (Fixed64)
    2 "severityNumber" (Enum(SEVERITIES))
    3 "severityText" (Text)
    5 "body" (Nested(&ANY_VALUE))
    6 "attributes" [Nested(&KEY_VALUE)]
    7 "droppedAttributesCount" (Uint32)
    8 "flags" (Fixed32)
    9 "traceId" (Id(16))
    10 "spanId" (Id(8))
    11 "observedTimeUnixNano" (Fixed64)
    12 "eventName" (Text)
});

const TEMPORALITIES: &[&str] = &["UNSPECIFIED", "DELTA", "CUMULATIVE"];
message!(pub METRICS "ExportMetricsServiceRequest" {
    1 "resourceMetrics" [Nested(&RESOURCE_METRICS)]
});
message!(RESOURCE_METRICS "ResourceMetrics" {
    1 "resource" (Nested(&RESOURCE))
    2 "scopeMetrics" [Nested(&SCOPE_METRICS)]
    3 "schemaUrl" (Text)
});
message!(SCOPE_METRICS "ScopeMetrics" {
    1 "scope" (Nested(&SCOPE))
    2 "metrics" [Nested(&METRIC)]
    3 "schemaUrl" (Text)
});
message!(METRIC "Metric" {
    1 "name" (Text)
    2 "description" (Text)
    3 "unit" (Text)
    5 "gauge" (Nested(&GAUGE))
    7 "sum" (Nested(&SUM))
    9 "histogram" (Nested(&HISTOGRAM))
    10 "exponentialHistogram" (Nested(&EXPONENTIAL))
    11 "summary" (Nested(&SUMMARY))
    12 "metadata" [Nested(&KEY_VALUE)]
});
message!(GAUGE "Gauge" {
    1 "dataPoints" [Nested(&NUMBER_POINT)]
});
message!(SUM "Sum" {
    1 "dataPoints" [Nested(&NUMBER_POINT)]
    2 "aggregationTemporality" (Enum(TEMPORALITIES))
    3 "isMonotonic" (Bool)
});
message!(HISTOGRAM "Histogram" {
    1 "dataPoints" [Nested(&HISTOGRAM_POINT)]
    2 "aggregationTemporality" (Enum(TEMPORALITIES))
});
message!(EXPONENTIAL "ExponentialHistogram" {
    1 "dataPoints" [Nested(&EXPONENTIAL_POINT)]
    2 "aggregationTemporality" (Enum(TEMPORALITIES))
});
message!(SUMMARY "Summary" {
    1 "dataPoints" [Nested(&SUMMARY_POINT)]
});
message!(NUMBER_POINT "NumberDataPoint" {
    2 "startTimeUnixNano" (Fixed64)
    3 "timeUnixNano" (Fixed64)
    4 "asDouble" (Double)
    5 "exemplars" [Nested(&EXEMPLAR)]
    6 "asInt" (Sfixed64)
    7 "attributes" [Nested(&KEY_VALUE)]
    8 "flags" (Uint32)
});
message!(HISTOGRAM_POINT "HistogramDataPoint" {
    2 "startTimeUnixNano" (Fixed64)
    3 "timeUnixNano" (Fixed64)
    4 "count" (Fixed64)
    5 "sum" (Double)
    6 "bucketCounts" [Fixed64]
    7 "explicitBounds" [Double]
    8 "exemplars" [Nested(&EXEMPLAR)]
    9 "attributes" [Nested(&KEY_VALUE)]
    10 "flags" (Uint32)
    11 "min" (Double)
    12 "max" (Double)
});
message!(EXPONENTIAL_POINT "ExponentialHistogramDataPoint" {
    1 "attributes" [Nested(&KEY_VALUE)]
    2 "startTimeUnixNano" (Fixed64)
    3 "timeUnixNano" (Fixed64)
    4 "count" (Fixed64)
    5 "sum" (Double)
    6 "scale" (Sint32)
    7 "zeroCount" (Fixed64)
    8 "positive" (Nested(&BUCKETS))
    9 "negative" (Nested(&BUCKETS))
    10 "flags" (Uint32)
    11 "exemplars" [Nested(&EXEMPLAR)]
    12 "min" (Double)
    13 "max" (Double)
    14 "zeroThreshold" (Double)
});
message!(BUCKETS "Buckets" {
    1 "offset" (Sint32)
    2 "bucketCounts" [Uint64]
});
message!(SUMMARY_POINT "SummaryDataPoint" {
    2 "startTimeUnixNano" (Fixed64)
    3 "timeUnixNano" (Fixed64)
    4 "count" (Fixed64)
    5 "sum" (Double)
    6 "quantileValues" [Nested(&QUANTILE)]
    7 "attributes" [Nested(&KEY_VALUE)]
    8 "flags" (Uint32)
});
message!(QUANTILE "ValueAtQuantile" {
    1 "quantile" (Double)
    2 "value" (Double)
});
message!(EXEMPLAR "Exemplar" {
    2 "timeUnixNano" (Fixed64)
    3 "asDouble" (Double)
    4 "spanId" (Id(8))
    5 "traceId" (Id(16))
    6 "asInt" (Sfixed64)
    7 "filteredAttributes" [Nested(&KEY_VALUE)]
});
