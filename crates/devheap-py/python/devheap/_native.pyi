"""The Rust half of the package."""
