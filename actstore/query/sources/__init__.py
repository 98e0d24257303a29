"""Gets a store's tables and rows from a disk or from `actstore serve`, behind one interface, `StoreSource`."""
