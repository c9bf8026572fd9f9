//! The XPU backend, on stand-ins for both generations of the runtime. Each test has a process of its own.

mod adoption;
mod conformance;
mod copies;
mod devices;
mod errors;
mod lifetime;
mod loading;
mod markers;
mod memory;
mod rig;
