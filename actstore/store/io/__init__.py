"""Files and locks, on a disk or in object storage. Nothing here knows what a store's files mean."""
