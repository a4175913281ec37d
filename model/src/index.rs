use bytemuck::{Pod, Zeroable};

macro_rules! indices {
    ($($name:ident),*) => {$(
        /// A position in one table of a dictionary. Position 0 holds the empty entry and means "unset".
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u32);

        impl $name {
            pub const UNSET: Self = Self(0);

            pub fn position(self) -> usize {
                self.0 as usize
            }

            pub fn is_set(self) -> bool {
                self.0 != 0
            }
        }

        impl From<u32> for $name {
            fn from(position: u32) -> Self {
                Self(position)
            }
        }

        impl From<$name> for u64 {
            fn from(index: $name) -> u64 {
                index.0.into()
            }
        }
    )*};
}

indices!(StringIndex, MappingIndex, LocationIndex, FunctionIndex, LinkIndex, AttributeIndex, StackIndex);
