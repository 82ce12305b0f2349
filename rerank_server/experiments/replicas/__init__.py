"""The event store for several machines: indexes in OpenSearch, and a spool on each machine."""
