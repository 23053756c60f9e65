def varied(completion_ids):
    return [sum(ids) % 7 / 6 for ids in completion_ids]
