"""monitorkit in other people's training code. `make test-ecosystem` installs the libraries, and runs this."""
