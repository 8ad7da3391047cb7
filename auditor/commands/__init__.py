"""The subcommands of `kaudit`. Only these modules print or exit."""
