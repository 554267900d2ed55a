"""A job of several nodes. docs/clusters.md explains it.

    every agent        member, seat, uplink, express, peers, depot, desk, and on node 0 keeping
    the coordinator    main, head, roster, remote, leases, endings, buddies, relays, evacuation,
                       memoirs, succession
    both               protocol, naps, tabs, wiring

The coordinator is a child of node 0's agent. It runs the same referee and recoveries as a job of one node,
on copies of the trainers' figures.
"""
