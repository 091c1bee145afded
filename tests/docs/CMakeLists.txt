paceline_pytest(docs)
