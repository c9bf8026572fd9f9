//! The Vulkan backend under synchronization validation, on lavapipe or SwiftShader. `ci/vulkan.sh` prints the
//! environment. The modules named `sparse` and `budget` need what only lavapipe has.

// Nearly every line here is a raw Vulkan call, and the validation layer judges them all.
#![allow(clippy::undocumented_unsafe_blocks)]

mod adoption;
mod budget;
mod export;
mod failures;
mod limits;
mod ordering;
mod own_device;
mod rig;
mod sparse;
mod spy;
mod timestamps;
mod transfers;

mod conformance {
    mod sparse {
        devheap::backend::conformance_tests!(crate::rig::Rig::sparse());
    }

    mod segments {
        devheap::backend::conformance_tests!(crate::rig::Rig::segments());
    }

    mod staged {
        use crate::rig::{Rig, Setup, segments};

        devheap::backend::conformance_tests!(Rig::new(
            Setup::default(),
            segments().stage_all_transfers(true)
        ));
    }

    mod non_coherent {
        devheap::backend::conformance_tests!(crate::rig::Rig::non_coherent());
    }
}
