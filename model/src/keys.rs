//! Attribute names and values that several components agree on.

pub const PROCESS_PID: &str = "process.pid";
pub const EXECUTABLE_PATH: &str = "process.executable.path";
pub const EXECUTABLE_NAME: &str = "process.executable.name";
pub const CONTAINER_ID: &str = "container.id";
pub const POD_UID: &str = "k8s.pod.uid";
pub const SYSTEMD_UNIT: &str = "systemd.unit.name";
pub const SERVICE_NAME: &str = "service.name";
/// How a service's name starts if it has none of its own.
pub const UNKNOWN_SERVICE: &str = "unknown_service";
/// On a sample whose trace is not known, so that it cannot have a link.
pub const SPAN_ID: &str = "span_id";
/// Of a process: why a runtime's frames lack names or callers, and the cure.
pub const RUNTIME_PROBLEM: &str = "profcol.runtime.problem";
/// Of a process, in the report that has its last heap.
pub const OOM_KILLED: &str = "profcol.oom_killed";
/// Of a profile: the probe or counter that it comes from.
pub const EVENT: &str = "profcol.event";
pub const SPAN_NAME: &str = "span.name";
pub const ROOT_SPAN_NAME: &str = "span.root.name";
pub const THREAD_ID: &str = "thread.id";
pub const THREAD_NAME: &str = "thread.name";
pub const CPU_NUMBER: &str = "cpu.logical_number";
pub const BUILD_ID_GNU: &str = "process.executable.build_id.gnu";
pub const BUILD_ID_GO: &str = "process.executable.build_id.go";
pub const BUILD_ID_HTLHASH: &str = "process.executable.build_id.htlhash";
pub const FRAME_TYPE: &str = "profile.frame.type";
/// On a scope whose profiles are the columns of one pprof profile: where each column stood.
pub const SAMPLE_TYPE_ORDER: &str = "pprof.scope.sample_type_order";
/// On a scope: the kind of the type that tools show first.
pub const DEFAULT_SAMPLE_TYPE: &str = "pprof.scope.default_sample_type";

/// Which of several files a profile was read from.
pub const FILE: &str = "file";
/// Go's profiles of contention have the same types, so the names of their scopes tell them apart.
pub const MUTEX_SCOPE: &str = "mutex";
pub const BLOCK_SCOPE: &str = "block";

/// The sample type of time spent off a CPU.
pub const OFF_CPU: &str = "off_cpu";
pub const NETWORK_SENT: &str = "network_sent";
pub const NETWORK_RECEIVED: &str = "network_received";

pub const FRAME_NATIVE: &str = "native";
pub const FRAME_GO: &str = "go";
pub const FRAME_KERNEL: &str = "kernel";
pub const FRAME_ABORT: &str = "abort-marker";
/// Before the name of each of a Go program's pprof labels.
pub const LABEL_PREFIX: &str = "process.context.label.";
