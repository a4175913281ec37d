use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use object::elf::PT_GNU_EH_FRAME;
use profcol_executable::{Elf, ElfAddress, Error, Executable};
use sha2::{Digest, Sha256};

/// Chromium, among the largest programs there are, has a tenth of this.
const MAX_SECTION_BYTES: u64 = 256 << 20;

/// What a file's table is made from.
pub struct Source<'a> {
    pub(crate) executable: &'a Executable,
    pub(crate) eh_frame: Vec<u8>,
    pub(crate) address: ElfAddress,
}

impl<'a> Source<'a> {
    pub fn read(executable: &'a Executable) -> Result<Self, Error> {
        let elf = &executable.elf;
        let place = match elf.section(".eh_frame") {
            Some(section) => Some((section.address, (section.offset, section.size))),
            None => address_from_header(elf).and_then(|address| Some((address, elf.locate(address)?))),
        };
        let Some((address, (offset, size))) = place else {
            return Ok(Self { executable, eh_frame: Vec::new(), address: ElfAddress(0) });
        };
        Ok(Self { executable, eh_frame: elf.contents.read(offset, size, MAX_SECTION_BYTES)?, address })
    }

    /// Equal for files that have the same table, such as copies of one library in many images.
    pub fn digest(&self) -> [u8; 32] {
        let places = [self.address.0, self.executable.elf.entry.0].map(u64::to_le_bytes);
        let entry_code = self.code(self.executable.elf.entry.0, crate::x86_64::ENTRY_STUB_BYTES);
        // Reading a Go program's table only to compare it would cost as much as compiling it.
        let of_go =
            Vec::from_iter(self.executable.go.as_ref().map(|_| self.executable.id.0.get().to_le_bytes()));
        Sha256::new()
            .chain_update(places.as_flattened())
            .chain_update(entry_code)
            .chain_update(&self.eh_frame)
            .chain_update(of_go.as_flattened())
            .finalize()
            .into()
    }

    /// Up to `len` bytes of code.
    pub(crate) fn code(&self, address: u64, len: u64) -> Vec<u8> {
        let read =
            |(offset, left): (_, u64)| self.executable.elf.contents.read_at_most(offset, len.min(left)).ok();
        self.executable.elf.locate(ElfAddress(address)).and_then(read).unwrap_or_default()
    }
}

/// Finds the section in a file that has lost its section headers.
fn address_from_header(elf: &Elf) -> Option<ElfAddress> {
    let segment = elf.segments.iter().find(|segment| segment.kind == PT_GNU_EH_FRAME)?;
    let mut bytes = elf.contents.read_at_most(segment.offset, 32).ok()?;
    // The search table is not read, so its encodings are marked as omitted.
    bytes.get_mut(2..4)?.fill(gimli::DW_EH_PE_omit.0);
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address.0);
    let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
    header.eh_frame_ptr().direct().ok().map(ElfAddress)
}
