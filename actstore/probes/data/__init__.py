"""From a task to rows of a store: sites, examples, splits and features."""
