"""The Serve deployments of the graph, and the engines that its replicas wrap."""
