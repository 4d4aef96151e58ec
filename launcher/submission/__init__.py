"""From a composed config to a frozen run folder."""
