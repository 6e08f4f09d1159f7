//! Raw libfabric bindings, loaded at run time.
