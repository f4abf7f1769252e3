// Reads [[panel, replies], ...] and prints what each panel shows, as @grafana/data works it out.
// Only the step from a reply to data frames is ours, since Grafana's server does most of that.
const Module = require("module");

// These serve Grafana's pages, and are not installed. Using one raises an error.
const absent = `react-use marked marked-mangle dompurify date-fns d3-interpolate papaparse
  @leeoniya/ufuzzy`.split(/\s+/);
const load = Module._load;
Module._load = (name, ...rest) => {
  if (name === "@grafana/i18n") return { t: (key, english) => english };
  return absent.includes(name) ? class {} : load(name, ...rest);
};
globalThis.window = { addEventListener() {}, localStorage: {} };
Object.defineProperty(globalThis, "navigator", { value: { languages: ["en-US"] } });

const g = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

const theme = g.createTheme();
g.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(g.standardTransformers))].map((it) => ({ ...it, transformation: it })),
);

const STANDARD = "unit min max decimals displayName noValue links color mappings thresholds";
const CUSTOM = "lineStyle cellOptions";
const setting = (path, isCustom) => ({
  id: isCustom ? `custom.${path}` : path,
  name: path,
  path,
  isCustom,
  process: path === "displayName" ? g.displayNameOverrideProcessor : g.identityOverrideProcessor,
  shouldApply: () => true,
});
const fieldConfigRegistry = new g.FieldConfigOptionsRegistry(() => [
  ...STANDARD.split(" ").map((path) => setting(path, false)),
  ...CUSTOM.split(" ").map((path) => setting(path, true)),
]);

const toNumber = (text) => Number(text.replace("Inf", "Infinity"));
const field = (name, type, values, more) => ({ name, type, values, config: {}, ...more });

// A frame for each series. An empty reply gives one frame without fields.
function seriesFrames({ refId, legendFormat }, reply) {
  if (!reply.length) return [{ refId, fields: [], length: 0 }];
  return reply.map(({ metric, value, values = [value] }) => {
    const displayNameFromDS = legendFormat.replace(/{{(\w+)}}/g, (_, name) => metric[name] ?? "");
    const times = values.map(([time]) => time * 1000);
    const numbers = values.map(([, text]) => toNumber(text));
    const more = { labels: metric, config: { displayNameFromDS } };
    const fields = [field("Time", "time", times), field("Value", "number", numbers, more)];
    return { refId, fields, length: values.length };
  });
}

// One frame, with a field for each label that occurs. So an empty reply has no such field.
function tableFrames({ refId }, reply) {
  const labels = new Set(reply.flatMap(({ metric }) => Object.keys(metric)));
  const fields = [
    field("Time", "time", reply.map(({ value }) => value[0] * 1000)),
    ...[...labels].map((name) => field(name, "string", reply.map((it) => it.metric[name] ?? ""))),
    field(`Value #${refId}`, "number", reply.map(({ value }) => toNumber(value[1]))),
  ];
  return [{ refId, fields, length: reply.length }];
}

// The variables that read the data. A name that leads nowhere stays as it is written.
function replaceVariables(text, scope) {
  const { frame, field, rowIndex } = scope?.__dataContext?.value ?? {};
  const cell = (name) => frame?.fields.find((it) => nameOf(it, frame) === name)?.values[rowIndex];
  return text
    .replace(/\${__field\.labels\.(\w+)}/g, (all, label) => field?.labels?.[label] ?? all)
    .replace(/\${__data\.fields\.(\w+)(:\w+)?}/g, (all, name) => cell(name) ?? all);
}

const nameOf = (field, frame) => g.getFieldDisplayName(field, frame);
const textOf = (display) => g.formattedValueToString(display);

function column(field, frame) {
  const displays = field.values.map((value) => field.display(value));
  return {
    name: nameOf(field, frame),
    type: field.type,
    values: field.values,
    texts: displays.map(textOf),
    colors: displays.map((display) => display.color),
    config: field.config,
    link: field.getLinks({ valueRowIndex: 0 })[0]?.href,
  };
}

async function show([panel, replies]) {
  const started = process.cpuUsage();
  const given = panel.targets.flatMap((target, index) =>
    (target.format === "table" ? tableFrames : seriesFrames)(target, replies[index]),
  );
  const { fieldConfig, transformations = [], options } = panel;
  const shared = { fieldConfig, replaceVariables, theme, timeZone: "utc" };
  const transformed = await lastValueFrom(g.transformDataFrame(transformations, given));
  const data = g.applyFieldOverrides({ ...shared, fieldConfigRegistry, data: transformed });
  const { user, system } = process.cpuUsage(started);
  const { reduceOptions } = options;
  const reduced = reduceOptions ? g.getFieldDisplayValues({ ...shared, data, reduceOptions }) : [];
  return {
    cpu_seconds: (user + system) / 1e6,
    knows_unit: fieldConfig.defaults.unit in g.getValueFormatterIndex(),
    frames: data.map((frame) => frame.fields.map((field) => column(field, frame))),
    reduced: reduced.map(({ display }) => ({ ...display, text: textOf(display) })),
  };
}

(async () => {
  const shown = [];
  for (const item of JSON.parse(require("fs").readFileSync(0, "utf8"))) {
    shown.push(await show(item));
  }
  console.log(JSON.stringify(shown));
})();
