"""What runs leave behind, made fit to look at: comparisons, reports, use of resources and cleaning up."""
