//! The offsets and type numbers of one build of V8. Most are in its `v8dbg_` symbols.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use object::elf::SHT_DYNSYM;
use profcol_executable::{Elf, ElfAddress, Symbol};

use super::abi::V8Layout;
use super::baseline::BytecodeSizes;

/// Those of Node 18 to 26. What has no symbol is only known to hold for these.
const VERSIONS: RangeInclusive<(u32, u32)> = (10, 2)..=(14, 99);
const MIN_BUILTINS_BYTES: u64 = 512 << 10;

/// Instance types. One that this version lacks is `None`.
#[derive(Clone, Copy)]
pub(super) struct Types {
    pub shared: u16,
    pub shared_wrapper: Option<u16>,
    pub script: u16,
    pub debug_info: u16,
    pub scope_info: u16,
    pub bytecode: u16,
    pub byte_arrays: [Option<u16>; 2],
    pub code: u16,
    /// Of the object that holds a code's instructions, where that is not the code itself.
    pub instructions: Option<u16>,
    pub wasm_instance: Option<u16>,
    pub wasm_module: Option<u16>,
}

#[derive(Clone, Copy)]
pub(super) struct CodeOffsets {
    /// The first instruction is there, or with `Types::instructions` its address.
    pub start: u16,
    pub size: u16,
    pub flags: u16,
    /// For baseline code, these two are its bytecode and how that was compiled.
    pub deoptimization: u16,
    pub positions: u16,
    /// These three are indices in the data for deoptimisation.
    pub literals: u16,
    pub inlinings: u16,
    pub shared: u16,
}

#[derive(Clone, Copy)]
pub(super) struct Build {
    pub version: (u32, u32),
    pub layout: V8Layout,
    /// The bounds of the builtins and bytecode handlers.
    pub builtins: [ElfAddress; 2],
    pub types: Types,
    pub code: CodeOffsets,
    pub bytecode_data: u16,
    pub bytecode_sizes: Option<BytecodeSizes>,
    pub bytecode_positions: u16,
    /// The slot of a `ScopeInfo` at which the names of its variables begin.
    pub first_variable: u16,
    pub baseline_kind: u16,
    pub regexp_kind: u16,
}

fn value_of(elf: &Elf, symbol: &Symbol) -> Option<u32> {
    let bytes = elf.contents.read(elf.locate(ElfAddress(symbol.value))?.0, 4, 4).ok()?;
    Some(u32::from_le_bytes(bytes.try_into().ok()?))
}

/// A variable that is 0 may take no room in the file.
pub(crate) fn exported_number(elf: &Elf, name: &str) -> Option<u32> {
    elf.exported(name).map(|symbol| value_of(elf, &symbol).unwrap_or(0))
}

/// An error says why it is not.
pub(crate) fn known_version(elf: &Elf) -> Result<(u32, u32), String> {
    let part = |name| exported_number(elf, &format!("_ZN2v88internal7Version6{name}_E"));
    let version @ (major, minor) =
        part("major").zip(part("minor")).ok_or("this build does not export its version")?;
    VERSIONS
        .contains(&version)
        .then_some(version)
        .ok_or_else(|| format!("version {major}.{minor} is not known"))
}

struct Constants<'a>(&'a Elf, BTreeMap<String, Symbol>);

impl Constants<'_> {
    /// The names of fields end in a type, which keeps changing.
    fn optional(&self, start: &str) -> Option<u16> {
        let (_, symbol) =
            self.1.range(start.to_owned()..).next().filter(|(name, _)| name.starts_with(start))?;
        // A variable that is 0 may take no room in the file.
        value_of(self.0, symbol).unwrap_or(0).try_into().ok()
    }

    fn any(&self, starts: &[&str]) -> Result<u16, String> {
        let lacks =
            || format!("this build is not known, as it lacks v8dbg_{}", starts[0].trim_end_matches('_'));
        starts.iter().find_map(|start| self.optional(start)).ok_or_else(lacks)
    }

    fn get(&self, start: &str) -> Result<u16, String> {
        self.any(&[start])
    }

    fn types(&self) -> Result<Types, String> {
        Ok(Types {
            shared: self.get("type_SharedFunctionInfo__")?,
            shared_wrapper: self.optional("type_SharedFunctionInfoWrapper__"),
            script: self.get("type_Script__")?,
            debug_info: self.get("type_DebugInfo__")?,
            scope_info: self.get("type_ScopeInfo__")?,
            bytecode: self.get("type_BytecodeArray__")?,
            byte_arrays: ["type_ByteArray__", "type_TrustedByteArray__"].map(|name| self.optional(name)),
            code: self.get("type_Code__")?,
            instructions: self.optional("type_InstructionStream__"),
            wasm_instance: self.optional("type_WasmInstanceObject__"),
            wasm_module: self.optional("type_WasmModuleObject__"),
        })
    }

    fn code(&self, major: u32) -> CodeOffsets {
        let or = |start, usual| self.optional(start).unwrap_or(usual);
        let deoptimization = if major < 12 { 16 } else { 8 };
        let shared = self.optional("DeoptimizationDataWrappedSharedFunctionInfoIndex");
        CodeOffsets {
            start: or("class_Code__instruction_start__", 40),
            size: or("class_Code__instruction_size__", 56),
            flags: or("class_Code__flags__", 48),
            deoptimization,
            positions: deoptimization + 8,
            literals: or("DeoptimizationDataLiteralArrayIndex", 2),
            inlinings: or("DeoptimizationDataInliningPositionsIndex", 7),
            shared: shared.unwrap_or(or("DeoptimizationDataSharedFunctionInfoIndex", 6)),
        }
    }
}

impl Build {
    /// An error says why the build cannot be read.
    pub fn read(elf: &Elf) -> Result<Self, String> {
        let version @ (major, _) = known_version(elf)?;
        let constants = Constants(elf, elf.symbols_starting_with(SHT_DYNSYM, "v8dbg_").collect());
        if constants.get("TaggedSize")? != 8 {
            return Err("this build compresses its pointers".to_owned());
        }
        // They have no call frame information, and stripped builds no symbol.
        let builtins = elf
            .widest_gap_between_functions()
            .filter(|it| it.end.0.saturating_sub(it.start.0) >= MIN_BUILTINS_BYTES);
        let builtins = builtins.ok_or("its builtins cannot be found")?;
        Ok(Self {
            version,
            layout: V8Layout {
                function_shared: constants.get("class_JSFunction__shared__")?,
                shared_name: constants.get("class_SharedFunctionInfo__name_or_scope_info__")?,
                shared_script: constants
                    .any(&["class_SharedFunctionInfo__script__", "class_SharedFunctionInfo__script_or"])?,
                shared_literal_id: constants.get("class_SharedFunctionInfo__flags__")?.saturating_add(4),
                script_id: constants.get("class_Script__line_ends__")?.saturating_add(8),
                bytecode_type: constants.types()?.bytecode,
                baseline_bytecode: constants.code(major).deoptimization,
                wasm_frame: constants.optional("frametype_WasmFrame").unwrap_or(u16::MAX),
            },
            builtins: [builtins.start, builtins.end],
            types: constants.types()?,
            code: constants.code(major),
            bytecode_data: constants.get("class_BytecodeArray__data__")?,
            bytecode_sizes: BytecodeSizes::read(elf),
            bytecode_positions: if major < 12 { 32 } else { 24 },
            first_variable: constants.get("scopeinfo_idx_first_vars")?,
            baseline_kind: constants.get("CodeKindBaseline")?,
            // It has no symbol, and stands before the kinds of WebAssembly's code.
            regexp_kind: constants.get("CodeKindInterpretedFunction")?.saturating_sub(if major < 12 {
                7
            } else {
                6
            }),
        })
    }
}
