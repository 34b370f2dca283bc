"""A study's report: leaderboard, verdict, figures, HTML page and evidence bundle."""
