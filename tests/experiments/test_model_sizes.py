"""The same measures on models of other sizes."""

from hedgelens.experiments.extensions import model_sizes
from hedgelens.experiments.interventions import activation_patching


def test_each_model_is_measured_on_its_own_responses(finished_project):
    model_probes = model_sizes.build_model_probes(finished_project.load_results().context)
    assert [probes.model_name for probes in model_probes] == ["twin.gguf", "model.gguf"]
    for probes in model_probes:
        assert probes.untuned.dataset.corpus.name == probes.tuned.dataset.corpus.name
        event_count = len(probes.untuned.dataset.labels.load().hedges)
        assert probes.untuned.predictions.auc.load().curve["positives"][0] == event_count > 0


def test_patching_is_included_only_if_study_has_it(project):
    context = project.load_results().context
    dataset = model_sizes.build_model_probes(context)[0].tuned.dataset
    [choice] = activation_patching.list_event_choices(context)
    record_name = activation_patching.build_patching_effect(dataset, choice).name
    assert record_name in {record.name for record in model_sizes.build_stages(context)}

    study_path = project.directory / "paper/studies/ungrounded.toml"
    study_path.write_text('extends = "tiny"\ngrounding = false\n')
    results = project.load_results("ungrounded")
    assert model_sizes.EXPERIMENT in results.experiments
    assert record_name not in results.records
    data, _ = model_sizes.plot_by_size.build(results)
    assert set(data["measure"]) == {"Generated: AUC", "Unsaid: gain over text baseline"}
    assert "patching" not in model_sizes.describe_experiment(results)
