"""Go: modules, and `go test`."""
