paceline_pytest(bench)
