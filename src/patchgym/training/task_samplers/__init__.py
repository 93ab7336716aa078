"""Which task comes next: shuffled, by pass rate, or from several sources by weight."""
