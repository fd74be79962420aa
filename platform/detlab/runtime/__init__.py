"""The Ray session, resource allocation and worker groups."""
