"""Every feature through every interface, beside a peer, on a small input and on ten times a usual one."""
