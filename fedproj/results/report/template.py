"""The page's Jinja template. It is in a Python file because Flower's app bundle drops HTML files."""

PAGE_START = '<!DOCTYPE html>\n<html lang="en" data-generator="fedproj">'

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 76rem;
  margin: 0 auto; padding: 1rem 1.5rem 4rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; } h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
p { margin: .3rem 0; } .note { color: #5a6475; font-size: .87rem; } .fault { color: #b3261e; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: right; } td { white-space: nowrap; }
thead th { color: #5a6475; font-weight: 500; font-size: .87rem; vertical-align: bottom; }
tbody th, .text { text-align: left; font-weight: 400; } h1, summary, .text { overflow-wrap: anywhere; }
td.text { white-space: normal; } tbody th { white-space: nowrap; } small { opacity: .7; }
.ruled tbody tr { border-top: 1px solid #e3e7ee; } .wide { width: 100%; margin: .8rem 0 .3rem; }
.wide tbody th { white-space: normal; min-width: 13rem; }
.scroll { overflow: auto; max-width: 100%; } .tall { max-height: 26rem; }
.row { display: flex; flex-wrap: wrap; gap: 0 2.5rem; } .row > div { max-width: 100%; }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); }
.charts img { width: 100%; }
.pen { display: inline-block; width: 1.4rem; margin-right: .5rem; vertical-align: middle; }
.heat { background: rgb(31 119 180 / calc(var(--v) * .7)); text-align: center; }
.bar { min-width: 7rem; background: linear-gradient(90deg, #bcd6ea calc(var(--v) * 1%), #0000 0); }
.split td, .split thead th { padding: .15rem .2rem; font-size: .75rem; min-width: 1.1rem; }
.split thead span { writing-mode: vertical-rl; rotate: 180deg; white-space: nowrap; max-height: 9rem;
  overflow: hidden; text-overflow: ellipsis; }
.start { border-left: 2px solid #1c2330; }
.thumbs img { width: 64px; margin: 0 3px 3px 0; image-rendering: pixelated; vertical-align: top; }
body > details { border-top: 1px solid #c9d0db; margin-top: 1.2rem; padding-top: .8rem; }
summary { cursor: pointer; font-weight: 600; } body > details > summary { font-size: 1.2rem; }
details details { margin-top: 1.2rem; }
"""

_MACROS = """
{% macro number(spread, form="{:,.1f}") -%}
  {% if spread %}{{ form.format(spread.mean) }}
    {%- if spread.deviation is not none %} <small>± {{ form.format(spread.deviation) }}</small>{% endif %}
  {%- else %}&ndash;{% endif %}
{%- endmacro %}

{% macro title(section) -%}
  <span class="pen" style="border-top: 3px {{ section.line_style[1] }} {{ section.line_style[0] }}"></span>
  {{- section.group.label }}
{%- endmacro %}

{% macro matrix(section) %}
<div><h3>Accuracy matrix, %</h3><div class="scroll"><table class="matrix">
<thead><tr><th>On task</th>
  {% for task in section.shown_tasks %}<th style="text-align: center">{{ task + 1 }}</th>{% endfor %}
</tr></thead><tbody>
{% for after in section.shown_tasks %}<tr><th>After {{ after + 1 }}</th>
  {% for task in section.shown_tasks if task <= after %}{% set cell = section.matrix[after][task] %}
  <td class="heat" style="--v: {{ ((cell.mean / 100) ** 2) | round(2) if cell else 0 }}">
    {{- number(cell) }}</td>
  {% endfor %}
</tr>{% endfor %}
</tbody></table></div></div>
{% endmacro %}

{% macro sites(group) %}
<div><h3>Sites</h3><div class="scroll tall"><table class="ruled sites">
<thead><tr><th class="text">Site</th><th>Accuracy, %</th><th>Training</th><th>Test</th></tr></thead><tbody>
{% for name, (accuracy, train, test) in group.summarize_sites().items() %}
<tr><th>{{ name }}</th>
  <td class="bar" style="--v: {{ accuracy.mean | round if accuracy else 0 }}">{{ number(accuracy) }}</td>
  <td>{{ "{:,.0f}".format(train.mean) }}</td><td>{{ "{:,.0f}".format(test.mean) }}</td></tr>
{% endfor %}
</tbody></table></div></div>
{% endmacro %}

{% macro confusions(section) %}
<div><h3>Most confused classes</h3><div class="scroll"><table class="ruled confusions">
<thead><tr><th class="text">Class</th><th class="text">Taken for</th><th>Images</th><th>Of the class</th></tr>
</thead><tbody>
{% for true_name, guess, count, share in section.confusions %}
<tr><td class="text">{{ true_name }}</td><td class="text">{{ guess }}</td><td>{{ count }}</td>
  <td>{{ "%.0f" % share }}%</td></tr>
{% endfor %}
</tbody></table></div></div>
{% endmacro %}

{% macro lineage(record) %}
<h3>Runs whose data is in the model</h3><div class="scroll"><table class="ruled lineage">
<thead><tr><th class="text">Run</th><th>From task</th><th>Accuracy, %</th><th>Seconds</th>
  <th class="text">Sites, with their new training images</th></tr></thead><tbody>
{% for run in record.lineage %}
<tr><td class="text">{{ run.out }}</td><td>{{ run.first_task }}</td>
  <td>{{ "" if run.final_accuracy is none else "%.1f" % run.final_accuracy }}</td>
  <td>{{ "{:,.0f}".format(run.seconds) }}</td><td class="text">
  {%- for name, count in run.sites.items() %}{{ name }} ({{ count }}){{ "" if loop.last else ", " }}
  {%- endfor %}</td></tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}

{% macro split(split, group) %}
<h3>Training images by class and site</h3>
<p class="note">Seed {{ group.seeds[0] }}. A line starts each task.
{% if split.classes | length < group.first.classes | length %}
Only the first {{ split.classes | length }} classes are shown.{% endif %}</p>
<div class="scroll tall"><table class="split"><thead><tr><th></th>
{% for name in split.classes %}<th><span>{{ name }}</span></th>{% endfor %}
</tr></thead><tbody>
{% for site, counts in split.rows.items() %}<tr><th>{{ site }}</th>
  {% for count in counts %}<td class="heat{{ ' start' if loop.index0 in split.starts else '' }}"
    {{- " " }}style="--v: {{ "%.2f" % (count / split.max_count) }}">{{ count or "" }}</td>{% endfor %}
</tr>{% endfor %}
</tbody></table></div>
{% endmacro %}
"""

_BODY = """
<h1>{{ sections[0].group.label if sections | length == 1 else "%d settings" % sections | length }}</h1>
<div class="scroll"><table class="ruled wide" id="summary">
<thead><tr><th class="text">Setting</th><th>Runs</th>
  {% for column in columns %}<th>{{ column.heading }}</th>{% endfor %}
</tr></thead><tbody>
{% for section in sections %}
<tr><th>{{ title(section) }}</th><td>{{ section.group.runs | length }}</td>
  {% for each in columns %}<td>{{ number(section.group.summarize_metric(each.get_metric)) }}</td>{% endfor %}
</tr>
{% endfor %}
</tbody></table></div>
{% for section in sections %}{% for run in section.group.runs %}
{% for sentence in describe_scores(run.results) %}
<p class="fault caveat">{{ run.directory.name }}: {{ sentence }}.</p>
{% endfor %}{% endfor %}{% endfor %}
<p class="note">Runs that differ only in their seed or fold are merged:
± and the bands are one standard deviation.
<a href="{{ csv }}" download="report.csv">This table as CSV</a></p>

<div class="charts">
{% for name, chart in charts.items() if chart %}
<div><h3>{{ name }}</h3><img src="{{ chart }}" alt="{{ name }}"></div>
{% endfor %}
</div>

{% for section in sections %}{% set group = section.group %}{% set record = group.first.results %}
<details{{ " open" if sections | length <= 3 else "" }}><summary>{{ title(section) }}</summary>
<p class="note">{{ group.first.classes | length }} classes, {{ record.tasks | length }}
  task{{ "s" * (record.tasks | length != 1) }}, {{ record.settings.get("backbone") }} at
  {{ record.settings.get("image-size") }} px. Seed{{ "s" * (group.seeds | length > 1) }}
  {{ group.seeds | join(", ") }}.</p>
{% for run in group.runs %}
  {% if run.results.error %}<p class="fault">{{ run.directory.name }} failed:
    {{ run.results.error }}</p>{% endif %}
  {% if run.results.missing %}<p class="fault">In {{ run.directory.name }}, some exchanges went without
    {{ run.results.missing | map(attribute="site") | unique | join(", ") }}.</p>{% endif %}
{% endfor %}
<div class="row">
{% if section.matrix %}{{ matrix(section) }}{% endif %}
{{ sites(group) }}
{% if section.confusions %}{{ confusions(section) }}{% endif %}
</div>
{% if record.lineage | length > 1 %}{{ lineage(record) }}{% endif %}
{% if section.split %}{{ split(section.split, group) }}{% endif %}
{% if section.images %}
<h3>Synthetic images</h3>
<p class="note">Seed {{ group.seeds[0] }}.
The server made them from the model alone, before the latest task.</p>
<div class="thumbs">{% for image in section.images %}<img src="{{ image }}" alt="">{% endfor %}</div>
{% endif %}
<details><summary>Settings</summary><table class="ruled"><tbody>
{% for key, value in record.settings.items() | sort %}
<tr><th>{{ key }}</th><td class="text">{{ value }}</td></tr>
{% endfor %}
</tbody></table></details>
</details>
{% endfor %}
"""

PAGE = f"""{PAGE_START}
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fedproj report</title>
<style>{_STYLE}</style>
</head>
<body>{_MACROS}{_BODY}</body>
</html>
"""
